"""How a chat template writes tool calls and their results, found by giving it some."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from grpo_api.base import Json
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.markers import TAG
from grpo_trainer.data.template import Template, TemplateFailure
from grpo_trainer.episodes.call_forms import FORMS, HERMES, CallForm, own_form
from grpo_trainer.episodes.replies import ToolCall, find_calls

# These are plain words, which no filter of a template changes. Mistral's want an id of nine characters.
_NAME, _KEY, _VALUE, _ID, _RESULT = "probe_tool", "probe_key", "probe_value", "probe0001", "probe_result"
_ASKED = {"role": "user", "content": "probe_question"}
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "A word."}},
    "required": [_KEY],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A.", "parameters": _PARAMETERS}}]


def _calling(calls: Sequence[tuple[str, str]]) -> Json:
    """Makes a stand-in for a reply with these ids and names. Only its last call has the probe's value."""
    values = [*["."] * (len(calls) - 1), _VALUE]
    written = [
        {"id": identity, "type": "function", "function": {"name": name, "arguments": {_KEY: value}}}
        for (identity, name), value in zip(calls, values, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": written}


@dataclass(frozen=True)
class _Spelling:
    """Templates differ in how they want a message with calls. DeepSeek's need both of these."""

    has_text_arguments: bool = False
    has_no_content: bool = False

    def of(self, message: Json) -> Json:
        calls = list(map(self._call, message["tool_calls"]))
        content = None if self.has_no_content and not message["content"] else message["content"]
        return message | {"content": content, "tool_calls": calls}

    def _call(self, call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if self.has_text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


@dataclass(frozen=True)
class _Probe:
    """This is what a template made of one call."""

    form: CallForm
    call: str
    turn_end: str = ""
    spelling: _Spelling = _Spelling()


_UNKNOWN = _Probe(HERMES, f'<tool_call>\n{{"name": "{_NAME}", "arguments": {{"{_KEY}"')


class ToolUse:
    """This knows how one chat template handles tools. Only one thread may use it at a time."""

    def __init__(self, template: Template) -> None:
        self._template = template

    def _split_turn_end(self, text: str) -> tuple[str, str]:
        """Takes text that ends with a whole reply. Gives what is the reply's own, and what ends its turn."""
        usual, body = self._template.markers.answer_end.strip(), text.rstrip()
        if body.endswith(usual):
            at = len(body) - len(usual)
        else:  # a call has an end of its own, such as <|eom_id|>
            at = next((tag.start() for tag in TAG.finditer(body) if tag.end() == len(body)), len(body))
        return text[:at], text[at:]

    @cached_property
    def _probe(self) -> _Probe:
        own = own_form(getattr(self._template.tokenizer, "response_template", None))
        for no_content, text_arguments in itertools.product((False, True), repeat=2):
            spelling = _Spelling(text_arguments, no_content)
            messages = [_ASKED, spelling.of(_calling([(_ID, _NAME)]))]
            try:
                whole = self._template.render(messages, _TOOLS, for_generation=False)
            except TemplateFailure:
                continue
            call, end = self._split_turn_end(whole.partition(_ASKED["content"])[2])
            for form in (own, *FORMS) if own else FORMS:
                found = find_calls(call + end if form.needs_turn_end else call, form, _TOOLS)
                read = [(each.name, each.arguments) for each in found if isinstance(each, ToolCall)]
                if (_NAME, {_KEY: _VALUE}) in read:
                    starts = regex.finditer(form.start, call, flags=regex.DOTALL)
                    at = max((s.start() for s in starts if s.start() < call.rindex(_NAME)), default=0)
                    return _Probe(form, call[at:], end, spelling)
        return _UNKNOWN

    @property
    def forms(self) -> Sequence[CallForm]:
        """Any model may be told in its prompt to write Hermes' form, so that one is always read."""
        return [HERMES] if self._probe.form is HERMES else [self._probe.form, HERMES]

    @property
    def turn_end(self) -> str:
        return self._probe.turn_end

    def form_name(self, tools: Sequence[Json]) -> str | None:
        """Names the form of calls. None unless the template shows the tools, a call and its result."""
        names = [str(tool.get("function", tool).get("name")) for tool in tools]
        result = {"role": "tool", "tool_call_id": _ID, "content": _RESULT}
        with contextlib.suppress(RunFailure):
            shown, bare = self._template.render([_ASKED], tools), self._template.render([_ASKED])
            shows_tools = shown != bare and all(name in shown for name in names)
            if shows_tools and self._probe is not _UNKNOWN:
                after = self.after_reply({_ID: _NAME}, [result], tools)
                return self._probe.form.name if _RESULT in after else None
        return None

    def call_opening(self, name: str | None, identity: str) -> str:
        """Gives the text that starts a call: up to the tool's name, or with a name up to its arguments."""
        before, _, after = self._probe.call.replace(_ID, identity).rpartition(_NAME)
        if name is None:
            return before
        after = after.partition(_KEY)[0]
        # A space belongs to the token after it.
        return before + name + after[: max(after.rfind("{"), after.rfind("<"), 0)].rstrip(" ")

    def spelled(self, messages: Sequence[Json]) -> list[Json]:
        """Gives the messages as this template wants them, and each result the name of its tool."""
        names: dict[Any, str] = {}
        written = []
        for message in messages:
            if calls := message.get("tool_calls"):
                names |= {call.get("id"): call["function"]["name"] for call in calls}
                message = self._probe.spelling.of(message)
            elif message["role"] == "tool" and message.get("tool_call_id") in names:
                message = {"name": names[message.get("tool_call_id")]} | message
            written.append(message)
        return written

    def _after_calls(self, calls: Json, following: Sequence[Json], tools: Any, *, is_last: bool) -> str:
        """Renders the messages after a stand-in for the reply, with a call for each result among them."""
        if not any(message["role"] == "tool" for message in following):
            return self._template.after_reply(following, for_generation=is_last)
        # A result that answers no call, as after one that could not be read, gets an id that templates take.
        following = [
            message
            if message["role"] != "tool" or message.get("tool_call_id") in calls
            else message | {"tool_call_id": f"{at:09}"}
            for at, message in enumerate(following)
        ]
        answered = [message["tool_call_id"] for message in following if message["role"] == "tool"]
        stand_in = _calling([(identity, calls.get(identity, "tool")) for identity in answered])
        asked, reply, *following = self.spelled([_ASKED, stand_in, *following])
        with contextlib.suppress(TemplateFailure):
            alone = self._template.render([asked, reply], tools, for_generation=False)
            whole = self._template.render([asked, reply, *following], tools, for_generation=is_last)
            closing, _ = self._split_turn_end(alone.partition(_VALUE)[2])
            after = whole.partition(_VALUE)[2]
            if _VALUE in alone and after.startswith(closing):
                return after.removeprefix(closing)
        return self._template.after_reply(following, for_generation=is_last)

    def after_reply(self, calls: Json, following: Sequence[Json], tools: Any) -> str:
        """Gives the text from a reply to the start of the next. Raises RunFailure.

        `calls` has the name of each of the reply's calls, by its id.
        """
        with contextlib.suppress(TemplateFailure):
            return self._after_calls(calls, following, tools, is_last=True)
        # Mistral's templates refuse a user's message after a result or after another, so each goes alone.
        runs: list[list[Json]] = []
        for role, group in itertools.groupby(following, lambda message: message["role"]):
            messages = list(group)
            runs += [messages] if role == "tool" else [[message] for message in messages]
        first, *later = (self._after_calls(calls, run, tools, is_last=run is runs[-1]) for run in runs)
        return first + "".join(text.removeprefix(self._template.markers.answer_end) for text in later)
