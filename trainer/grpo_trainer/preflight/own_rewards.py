"""Tries users' own reward functions on made-up completions, some of them built from the row's gold answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from grpo_api.errors import Outage
from grpo_api.preflight import Check
from grpo_api.rewards import Reward
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RewardError
from grpo_trainer.preflight import probes
from grpo_trainer.preflight.answers import Questions
from grpo_trainer.preflight.layouts import layout_not_rewarded, shown_layouts
from grpo_trainer.preflight.probes import Posed
from grpo_trainer.preflight.verdicts import failed, passed, warning
from grpo_trainer.rewards.custom.arguments import GOLD_COLUMNS
from grpo_trainer.rewards.grader import NO_TRAINER, Grader, GradingContext
from grpo_trainer.rewards.mishaps import is_function_failure
from grpo_trainer.rewards.samples import Mark

_ROWS_TRIED = 3
_GOLDS_TRIED = 3
_MAX_GOLD_CHARS = 20_000
# The function's name and the paths of files, in which such a word means nothing.
_PLACES = re.compile(r"reward \w+ \(\S+\)|\S*/\S*")
_NEEDS_GPU = re.compile(r"\b(?:cuda|nvidia|gpus?|vllm|flash_attn|triton)\b", re.IGNORECASE)


def _golds(posed: Posed, spec: GRPORunSpec) -> list[str]:
    """The cells that may be the gold answer: of the columns that are known for it, and then of any other."""
    known = [*filter(None, (reward.data_column for reward in spec.rewards)), *GOLD_COLUMNS]
    columns = [name for name in (*known, *posed.row) if name != spec.data.prompt_column]
    cells = (posed.row.get(column) for column in columns)
    cells = (cell[0] if isinstance(cell, list) and cell else cell for cell in cells)
    texts = (str(cell) for cell in cells if isinstance(cell, str | int | float))
    return list(dict.fromkeys(text for text in texts if 0 < len(text) <= _MAX_GOLD_CHARS))[:_GOLDS_TRIED]


def _texts(posed: Posed, spec: GRPORunSpec) -> Iterator[str]:
    """The most telling first, since the trial ends once two values differ."""
    yield probes.NO_ANSWER
    for gold in [*_golds(posed, spec), "42"]:
        final = gold.rpartition("####")[2].strip()
        yield from (gold, f"\\boxed{{{final}}}", f"<answer>{final}</answer>", f"The answer is\n#### {final}")
        yield f"Answer: {final}"
        yield from (probes.answered(posed, answer).completion for answer in (final, f"\\boxed{{{final}}}"))
        yield f"{'' if posed.think_opened else '<think>'}Let me see.</think> <answer>{final}</answer>"
        yield f"```python\n{gold}\n```"
    yield from shown_layouts(posed)
    yield "again " * 200


def _values(marks: Sequence[Mark]) -> list[float]:
    return sorted({mark.value for mark in marks if mark.value is not None})


@dataclass(frozen=True)
class _Trial:
    reward: Reward
    grader: Grader
    spec: GRPORunSpec
    tokenizer: Any

    def _marks(self, posed: Posed, texts: Sequence[str]) -> list[Mark]:
        """With a whole group, as in training, since a function may compare its completions."""
        from transformers import TrainerState

        def ids(text: str) -> list[int]:
            return list(self.tokenizer.encode(text, add_special_tokens=False)) if self.tokenizer else [0]

        group = islice(cycle(texts), self.spec.algorithm.generations)
        samples = [replace(probes.completed(posed, text), completion_ids=ids(text)) for text in group]
        state = TrainerState(epoch=0, max_steps=self.spec.training.max_steps or 1, num_train_epochs=1)
        marks = [
            grade.marks[0] for grade in self.grader.grade(samples, NO_TRAINER | {"trainer_state": state})
        ]
        if all(mark.event == "outages" for mark in marks):
            raise Outage(_summary(marks[0]))
        return marks

    def _until_values_differ(self, posed: Posed) -> list[Mark]:
        marks: list[Mark] = []
        texts = iter(dict.fromkeys(_texts(posed, self.spec)))
        while len(_values(marks)) < 2 and (group := list(islice(texts, self.spec.algorithm.generations))):
            marks += self._marks(posed, group)
            if any(mark.event == "reward_timeouts" for mark in marks):
                break
        return marks

    def _check_layout(self, posed: Posed) -> list[Check]:
        """Only its name tells that a function pays for a layout."""
        if "format" not in self.reward.label.lower() or not (shown := shown_layouts(posed)):
            return []
        text = shown[-1].removeprefix("<think>") if posed.think_opened else shown[-1]
        as_shown, plain, *_ = self._marks(posed, [text, probes.NO_ANSWER])
        if as_shown.value is None or plain.value is None or as_shown.value > plain.value:
            return []
        return [layout_not_rewarded(self.reward, shown[-1], "Change the prompt or the function.")]

    def run(self, rows: Sequence[Posed]) -> list[Check]:
        marks: list[Mark] = []
        for posed in rows:
            of_row = self._until_values_differ(posed)
            marks += of_row
            tells_apart = len(_values(of_row)) > 1
            if tells_apart or any(m.event == "reward_timeouts" for m in marks):
                break
        failures, values, label = list(filter(is_function_failure, marks)), _values(marks), self.reward.label
        # The model may never write these, so only a function that takes none of them is sure to fail.
        if len(failures) == len(marks):
            raise RewardError(f"{rows[0].place}: {_summary(failures[0])} Fix the function.")
        found = self._check_layout(rows[0])
        if failures:
            message = (
                f"{len(failures)} of {len(marks)} made-up answers failed: {_summary(failures[0])} Such "
                "completions get the worst value of their group, and a run in which most fail ends."
            )
            found.append(warning("rewards", "RewardFailed", message))
        elif not tells_apart:
            same = " or ".join(f"{value:.3g}" for value in values) or "None"
            message = (
                f"{label} gives every made-up answer to a row the same value ({same}), also those that are "
                "built from its gold answer, so it may teach nothing. Try it with `grpo score`. If it was "
                "written for strings and the prompts are messages, set the reward's input to Text."
            )
            found.append(warning("rewards", "RewardIndifferent", message))
        if found:
            return found
        return [
            passed("rewards", f"{label} runs, and gives made-up answers {values[0]:.3g} to {values[-1]:.3g}.")
        ]


def _summary(failure: Mark) -> str:
    return (failure.detail or "").partition("\n")[0]


def check_own_reward(
    reward: Reward, spec: GRPORunSpec, context: GradingContext, questions: Questions | None, tokenizer: Any
) -> list[Check]:
    """Tries a user's reward function. With no `questions`, it is only imported."""
    try:
        with Grader([reward], context) as grader:
            if not questions:
                return []
            rows = [questions.pose(position) for position in questions.sample(_ROWS_TRIED)]
            return _Trial(reward, grader, spec, tokenizer).run(rows)
    except RewardError as cause:
        if spec.workers.gpus and _NEEDS_GPU.search(_PLACES.sub("", str(cause))):
            return [warning("rewards", "NotChecked", f"There is no GPU here, which it may need: {cause}")]
        return [failed("rewards", cause)]
