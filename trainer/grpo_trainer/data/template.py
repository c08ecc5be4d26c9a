"""Turns messages into the tokens that the model goes on from. Training, workflows and benchmarks share it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from grpo_api.base import Json
from grpo_trainer.core.errors import NoChatTemplate, RunFailure
from grpo_trainer.data.markers import END_OF_THINKING, TAG, THINK, Markers
from grpo_trainer.data.messages import Messages

# The tokenizer holds about a hundred bytes for each token of a batch.
_CHARACTERS_AT_ONCE = 2**20
_REPLY = "\ue000reply\ue001"
_TEMPLATES_THINKING = re.compile(rf"{THINK}\s*({END_OF_THINKING}\s*)?\Z")


class TemplateFailure(RunFailure):
    """The chat template cannot render these messages."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            "InvalidSpec",
            f"The chat template fails on the prompts: {cause}. Check spec.model.chatTemplate and "
            "spec.dataset.systemPrompt.",
        )
        self.cause = cause


@dataclass(frozen=True)
class ReplyStart:
    """What a prompt already holds of the reply: the template's <think>, or a prefill."""

    text: str = ""

    @property
    def opens_thinking(self) -> bool:
        return self.text.rfind(THINK) > self.text.rfind(END_OF_THINKING)

    @property
    def unclosed(self) -> str:
        """The answer tag, code block or box that it leaves open. Rewards get it before the completion."""
        text = "" if self.opens_thinking else self.text.rpartition(END_OF_THINKING)[2]
        box = text.rfind("\\boxed{")
        is_open = {
            text.rfind("<answer>"): text.rfind("<answer>") > text.rfind("</answer>"),
            text.rfind("```"): text.count("```") % 2 == 1,
            box: text[box:].count("{") > text[box:].count("}"),
        }
        return text[min((at for at in is_open if at >= 0 and is_open[at]), default=len(text)) :]


def prefill_of(messages: Sequence[Json]) -> str | None:
    """The text of a last message that is the assistant's, and so starts the reply."""
    last = messages[-1] if len(messages) > 1 else {}
    return last.get("content") if last.get("role") == "assistant" and not last.get("tool_calls") else None


class Template:
    """A tokenizer's chat template, with the variables that the run gives it."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self._variables = tokenizer, dict(variables or {})

    def render(self, messages: Sequence[Json], tools: Any = None, *, for_generation: bool = True) -> str:
        """The template's own output. Raises TemplateFailure."""
        if not self.tokenizer.chat_template:
            raise NoChatTemplate
        options = self._variables | {"add_generation_prompt": for_generation}
        if tools:
            options["tools"] = tools
        try:
            text: str = self.tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
            text.encode()  # half of a surrogate pair, in a tool or a call, would break the tokenizer
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailure(error) from None
        return text

    @cached_property
    def markers(self) -> Markers:
        def render(messages: Messages, for_generation: bool) -> str:
            try:
                return self.render(messages, for_generation=for_generation)
            except TemplateFailure:
                return ""

        return Markers.of(render, self.tokenizer.bos_token)

    def as_rendered(self, text: str) -> str | None:
        """A text that is already in the template's form, ready for the model. None for any other.

        It must start as the template's conversations do, and end where a reply starts or within one. So a
        question that quotes special tokens, or a whole conversation, does not count.
        """
        markers, body = self.markers, text.lstrip()
        has_bos = bool(markers.bos) and body.startswith(markers.bos)
        while markers.bos and body.startswith(markers.bos):
            body = body.removeprefix(markers.bos)
        is_opened = has_bos or markers.opening.match(body.lstrip())
        if not (is_opened or markers.starts_bare):
            return None
        start = markers.after_last_reply(body)
        is_users_turn = start is None or markers.user.search(start)
        if is_users_turn:
            end = markers.question_end.search(body) if is_opened else None
            return markers.bos + body[: end.start()] + markers.generation_prompt if end else None
        assert start is not None
        has_begun = bool(_TEMPLATES_THINKING.sub("", start).strip())
        if has_begun and not (is_opened and self._is_unfinished(start)):
            return None
        if not is_opened and TAG.search(markers.generation_prompt) and not markers.user.search(body):
            return None
        return markers.bos + body

    def _is_unfinished(self, start: str) -> bool:
        """Whether this is the start of a reply, and not a quoted reply with a question after it."""
        if end := TAG.search(self.markers.answer_end):
            _, found, after = start.partition(end[0])
            if found and not TAG.sub("", after).strip():
                raise TemplateFailure(
                    "the text is in the template's form and ends with a whole answer, which the model is "
                    "to write"
                )
            return not found
        return "\n" not in start.strip() or ReplyStart(start).opens_thinking

    def rendered_question(self, messages: Sequence[Json]) -> tuple[int, str] | None:
        """The position and the text of the user's first message, if it is already in the template's form."""
        at = 1 if len(messages) > 1 and messages[0]["role"] == "system" else 0
        text = self.as_rendered(messages[at]["content"]) if messages[at]["role"] == "user" else None
        return None if text is None else (at, text)

    def after_reply(self, following: Sequence[Json], reply: str = "", *, for_generation: bool = True) -> str:
        """The text from a reply of the model to the start of the next, given the messages between."""
        stand_in = [{"role": "user", "content": "."}, {"role": "assistant", "content": _REPLY + reply}]
        whole = self.render([*stand_in, *following], for_generation=for_generation)
        _, found, text = whole.partition(_REPLY)
        if not found:
            raise RunFailure(
                "InvalidSpec",
                "The chat template leaves out the model's earlier replies, so it cannot hold several "
                "turns. Give another in spec.model.chatTemplate.",
            )
        return text

    def text(self, messages: Sequence[Json], tools: Any = None, *, new_turn: bool = False) -> str:
        """What the model goes on from. Raises TemplateFailure.

        With `new_turn`, a last message of the assistant is a whole reply, and not the start of one.
        """
        prefill = None if new_turn else prefill_of(messages)
        messages = messages if prefill is None else messages[:-1]
        at, text = self.rendered_question(messages) or (0, "")
        later = messages[at + 1 :]
        if text and later and later[0]["role"] == "assistant":
            text += self.after_reply(later[1:], later[0]["content"])
        elif not text or later:
            text = self.render(messages, tools)
        if not prefill:
            return text
        if THINK in prefill:
            text = _TEMPLATES_THINKING.sub("", text)
        gap = self.markers.gap
        return text + prefill if prefill.startswith(gap) or text.endswith(gap) else text + gap + prefill

    def tokens(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def ids(self, messages: Sequence[Json], tools: Any = None) -> list[int]:
        """The tokens of a prompt. Raises TemplateFailure."""
        return self.tokens(self.text(messages, tools))

    def reply_start(self, prompt_ids: Sequence[int]) -> ReplyStart:
        return self.reply_start_in(self.tokenizer.decode(list(prompt_ids)))

    def reply_start_in(self, text: str) -> ReplyStart:
        if text.rstrip().endswith(THINK):
            return ReplyStart(THINK)
        return ReplyStart(self.markers.after_last_reply(text) or "")


def _count(tokenizer: Any, texts: list[str], special: bool) -> list[int]:
    def ordinary(some: list[str]) -> list[int]:
        return list(map(len, tokenizer(some, add_special_tokens=special, verbose=False)["input_ids"]))

    # The ordinary call also turns off the backend's padding and truncation. The backend alone is faster, as
    # it can leave out offsets, but a tokenizer's class may do more than call it.
    first = ordinary(texts[:1])
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        counts = list(map(len, backend.encode_batch_fast(texts, add_special_tokens=special)))
        if counts[:1] == first:
            return counts
    return ordinary(texts)


def count_tokens(tokenizer: Any, texts: Iterable[str], *, add_special_tokens: bool = False) -> Iterator[int]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if (characters := characters + len(text)) >= _CHARACTERS_AT_ONCE:
            yield from _count(tokenizer, batch, add_special_tokens)
            batch, characters = [], 0
    if batch:
        yield from _count(tokenizer, batch, add_special_tokens)
