"""Finds the kind of task, and its columns, by their names and by what the first rows hold."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpo_api.errors import InputError
from grpo_api.rewards import Reward
from grpo_cli.init.tasks import Columns, Task
from grpo_trainer.data.cells import BadCell, Row, is_empty, spellings, unpacked
from grpo_trainer.data.messages import read_messages
from grpo_trainer.data.reward_columns import COUNTDOWN_COLUMNS
from grpo_trainer.rewards.code.reading import why_unusable
from grpo_trainer.rewards.maths.golds import accepted_answers, short_answer

# Each in order of preference.
_PROMPTS = ("prompt", "problem", "question", "problem_statement", "instruction", "query", "input", "messages")
_TRUTHS = ("reward_model.ground_truth", "ground_truth")
_ANSWERS = (*_TRUTHS, "final_answer", "expected_answer", "answer", "gold", "solution")
_TESTS = ("verification_info", "test_list", "tests", "test", "test_cases", "input_output", *_TRUTHS)
_CHATS = ("messages", "conversations", "conversation")
_REPLIES = ("completion", "response", "output", "solution", "answer")
_REST_OF_A_PROMPT = ("input", "context", "passage", "article", "story", "choices", "options")
_PASSAGES = (("passages", "gold"), ("context", "supporting_facts"))
USUAL = (*_PROMPTS, *_ANSWERS, *_TESTS, *_CHATS, *_REPLIES, *COUNTDOWN_COLUMNS, "text", "passages")

_COUNTER = re.compile(r"(.*[ _.-])?(id|idx|index|no|nr|#)\.?|unnamed: \d+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+$]?[\d.,/ ]*\d%?")
_WORD = re.compile(r"(?<![\\\w])[^\W\d_]{3,}")
_LONGEST_ANSWER = 100

Fits = Callable[[Row, str], object]


def _last_role(row: Row, column: str) -> str | None:
    try:
        messages = read_messages(row.get(column), "user")
    except BadCell:
        return None
    return messages[-1]["role"] if messages else None


def _is_prompt(row: Row, column: str) -> bool:
    """One that ends with the assistant's turn gives the answer away."""
    return _last_role(row, column) not in (None, "assistant")


def _is_chat(row: Row, column: str) -> bool:
    return _last_role(row, column) == "assistant"


def _is_prose(row: Row, column: str) -> bool:
    text = str(row.get(column))
    return _is_prompt(row, column) and (len(text.split()) > 2 or not text.isascii())


def _is_filled(row: Row, column: str) -> bool:
    return not is_empty(row.get(column))


def _is_answer(row: Row, column: str) -> bool:
    finals = map(short_answer, accepted_answers(row.get(column)))
    return any(len(final) <= _LONGEST_ANSWER and "\n" not in final.strip() for final in finals)


def _is_formula(row: Row, column: str) -> bool:
    """An answer with a digit or LaTeX, and one word at most. A short sentence is more likely a reply."""
    finals = map(short_answer, accepted_answers(row.get(column)))
    return _is_answer(row, column) and any(
        re.search(r"[\d\\]", final) and len(_WORD.findall(final)) <= 1 for final in finals
    )


def _is_number(row: Row, column: str) -> bool:
    return bool(_NUMBER.fullmatch(str(row.get(column)).strip())) and not _COUNTER.fullmatch(column)


def _is_tests(row: Row, column: str) -> bool:
    return _is_filled(row, column) and why_unusable(Reward(name="binary_code", column=column), row) is None


@dataclass(frozen=True)
class Finder:
    source: str
    rows: Sequence[Row]
    prompt_column: str | None = None
    answer_column: str | None = None

    def _refusal(self, cause: str, fix: str) -> InputError:
        listed = ", ".join(f"{name!r:.60}" for name in list(self.rows[0])[:30])
        return InputError(f"{self.source}: {cause}. Its columns are {listed}. {fix}.")

    def _named(self, names: Sequence[str], fits: Fits) -> list[str]:
        """Those in which most rows fit, as the data spells them."""
        found = [
            name for name in names if 2 * sum(bool(fits(row, name)) for row in self.rows) > len(self.rows)
        ]
        columns = list(self.rows[0])
        return [name if name in columns else next(iter(spellings(name, columns)), name) for name in found]

    def _column(
        self,
        what: str,
        usual: Sequence[str],
        fits: Fits,
        *,
        guess: Fits | None = None,
        but: str | None = None,
    ) -> str | None:
        """`what` is the prompt or the answer. With no usual name, it is the one column that fits `guess`."""
        if given := self.prompt_column if what == "prompt" else self.answer_column:
            if not any(given in row for row in self.rows):
                raise self._refusal(f"there is no column {given!r:.60}", f"Correct --{what}-column")
            return next(iter(self._named([given], fits)), None)
        if named := [name for name in self._named(usual, fits) if name != but]:
            return named[0]
        others = [name for name in self.rows[0] if name not in (but, self.prompt_column, self.answer_column)]
        if len(found := self._named(others, guess) if guess else []) > 1:
            cause = f"the {what} could be {' or '.join(f'{name!r:.60}' for name in found[:5])}"
            raise self._refusal(cause, f"Choose with --{what}-column")
        return next(iter(found), None)

    def _with_prompt(self, task: Task, answer: str | None) -> Columns:
        usual = (*_PROMPTS, "description", "text")
        if not (prompt := self._column("prompt", usual, _is_prompt, guess=_is_prose, but=answer)):
            raise self._refusal("no column holds prompts", "Add one, or name it with --prompt-column")
        is_whole = self.prompt_column or prompt.lower() in ("prompt", "messages")
        taken = {name.lower() for name in (prompt, answer or "")}
        for rest in () if is_whole else (name for name in _REST_OF_A_PROMPT if name not in taken):
            if any(_is_filled(row, rest) for row in self.rows):
                raise self._refusal(
                    f"the prompt seems split between {prompt!r:.60} and {rest!r}",
                    "Join them in a column named prompt, or take one alone with --prompt-column",
                )
        return Columns(task, prompt, answer)

    def _most_gold(self) -> int:
        """HotpotQA's form has no such column, and two gold passages."""
        lists = (unpacked(row.get("gold")) for row in self.rows)
        return max((len(each) for each in lists if isinstance(each, list) and each), default=2)

    def _of_sft(self) -> Columns | None:
        if not self.answer_column and (chat := self._column("prompt", _CHATS, _is_chat)):
            return Columns(Task.SFT, chat, holds_messages=True)
        if reply := self._column("answer", _REPLIES, _is_filled):
            return self._with_prompt(Task.SFT, reply)
        text = self._column("prompt", ["text"], _is_prose)
        return Columns(Task.SFT, text) if text else None

    def _of(self, task: Task, *, is_asked: bool) -> Columns | None:
        def has(*names: str) -> bool:
            return len(self._named(names, _is_filled)) == len(names)

        match task:
            case Task.RETRIEVER:
                return (
                    Columns(task, picks=self._most_gold())
                    if any(has("question", *form) for form in _PASSAGES)
                    else None
                )
            case Task.COUNTDOWN:
                return self._with_prompt(task, None) if has(*COUNTDOWN_COLUMNS) else None
            case Task.SFT:
                return self._of_sft()
            case Task.CUSTOM:
                return self._with_prompt(task, self._column("answer", _ANSWERS, _is_filled))
            case Task.CODE:
                answer = self._column("answer", _TESTS, _is_tests)
            case _:
                answer = (
                    self._column("answer", (*_ANSWERS, "target"), _is_answer, guess=_is_number)
                    if is_asked
                    else self._column("answer", _ANSWERS, _is_formula)
                )
        return self._with_prompt(task, answer) if answer else None

    def columns(self, task: Task | None) -> Columns:
        if task:
            if found := self._of(task, is_asked=True):
                return found
            raise self._refusal(
                f"no column holds what --task {task} needs, which is {_NEEDS[task]}",
                "Name it with --answer-column, or choose another --task",
            )
        # The more particular come first, since their rows also have an answer or a target.
        for each in (Task.RETRIEVER, Task.COUNTDOWN, Task.CODE, Task.MATHS):
            if found := self._of(each, is_asked=False):
                return found
        # Text with a numeric label is neither maths nor plain text to imitate, so that is not guessed.
        is_bare_text = (found := self._of_sft()) and not (found.answer or found.holds_messages)
        if found and not (is_bare_text and len(self.rows[0]) > 1):
            return found
        raise self._refusal(
            "no column has a usual name for answers, tests or replies",
            "Say what it is for with --task, such as maths, or custom for a reward of your own",
        )


_NEEDS = {
    **dict.fromkeys((Task.MATHS, Task.TOOLS), "a short final answer"),
    Task.CODE: "tests",
    Task.COUNTDOWN: "nums and target",
    Task.SFT: "conversations, replies or text",
    Task.RETRIEVER: "a question with passages and gold, or HotpotQA's form",
}
