"""Reads the thinking and the tool calls in a reply, with Transformers' response parser."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from grpo_api.base import Json
from grpo_trainer.data.markers import END_OF_THINKING, THINK
from grpo_trainer.episodes.call_forms import CallForm

MAX_ERRORS = 16
THINKING_MARKERS = (THINK, END_OF_THINKING, "[THINK]", "[/THINK]")

_THINKING = {
    "open_pattern": rf"\A\s*(?:{THINK}|\[THINK\])",
    "close": [END_OF_THINKING, "[/THINK]"],
}
_NAME = re.compile(r"[\w.:/ -]{1,128}")
# A reason may be shown to the model in a user's message, so none quotes the reply or a template's token.
_NOT_IN_FORM = "The tool call is not in the form that the instructions give."
_CUT_OFF = "The tool call was cut off at the limit of tokens."
_IN_THINKING = "The tool call is inside the thinking. End the thinking first."


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Json
    id: str | None = None
    """Mistral's models write one themselves."""


@dataclass(frozen=True)
class Reply:
    """This is a reply as a caller gets it."""

    content: str
    """The text with its thinking. It stops at the first call, unless a call cannot be read."""
    reasoning: str | None = None
    calls: Sequence[ToolCall] = ()
    errors: Sequence[str] = ()
    """There is a reason for each call that cannot be read."""


def _regions(text: str, name: str, field: Json, tools: Any = None) -> Iterator[tuple[bool, str, Any]]:
    """Splits the text. For each part, gives whether it is of the field, its own text, and its value."""
    from transformers.utils.chat_parsing import ResponseParser

    template = {"start_anchor_pattern": r"\A", "fields": {name: field, "content": {}}}
    parser, body = ResponseParser(template, prefix="", tools=tools), ""
    for event in [*parser.feed(text), *parser.finalize()[1]]:
        if event["type"] == "region_chunk":
            body += event["text"]
        elif event["type"] == "region_close":
            yield event["field"] == name, body, event["value"]
            body = ""


def split_thinking(text: str) -> tuple[str | None, str]:
    """Gives the thinking that the text starts with, if any, and the rest of the text."""
    regions = list(_regions(text, "reasoning_content", _THINKING))
    thinking = next((value for is_thinking, _, value in regions if is_thinking), None)
    return thinking, "".join(body for is_thinking, body, _ in regions if not is_thinking)


def without_thinking(reply: Reply, *, was_opened: bool) -> Reply:
    """Takes the thinking out of a reply's content. `was_opened` says that the prompt has its first tag."""
    _, said = split_thinking(THINK + reply.content if was_opened else reply.content)
    return replace(reply, content=said.strip())


def _decoded(value: Any) -> Any:
    """The parser hands on as text what is no JSON, and some models write their arguments as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"The tool call is not valid JSON: {reason} at character {error.pos + 1}.") from None


def _call(function: Any, identity: Any) -> ToolCall:
    """Raises ValueError with a reason for the model."""
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(name, str) and _NAME.fullmatch(name.strip())):
        raise ValueError("The tool call does not give the name of a tool.")
    arguments = _decoded(function.get("arguments", function.get("parameters", {})))
    if not isinstance(arguments, dict):
        raise ValueError("The arguments of the tool call must be a JSON object.")
    try:
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise ValueError("The arguments hold a number that is not finite, or half a character.") from None
    identity = function.get("id", identity)
    return ToolCall(name.strip(), arguments, identity.strip() if isinstance(identity, str) else None)


def _calls(form: CallForm, body: str, value: Any) -> Iterator[ToolCall | str]:
    """Gives the calls of one region, which may hold a list of them, or the reason why one is bad."""
    if form.rest is not None:
        rest = regex.sub(form.field["content_args"]["tag_pattern"], "", body, flags=regex.DOTALL)
        if rest.strip() != form.rest:
            yield _NOT_IN_FORM
            return
    for call in value if isinstance(value, list) else [value]:
        given = call if isinstance(call, dict) else {"function": call}
        try:
            functions = _decoded(given.get("function", given))
        except ValueError as error:
            yield str(error)
            continue
        for function in functions if isinstance(functions, list) and functions else [functions]:
            try:
                yield _call(function, given.get("id"))
            except ValueError as error:
                yield str(error)


def find_calls(text: str, form: CallForm, tools: Any, *, is_cut: bool = False) -> list[ToolCall | str]:
    """Gives each call that the text tries, or the reason why it cannot be read."""
    # XML has only text, which the tools' schemas turn into numbers and lists. JSON's values stay as written.
    schemas = tools if form.field.get("content") == "xml-inline" else None
    found: list[ToolCall | str] = []
    ends_in_call = False
    try:
        for ends_in_call, body, value in _regions(text, "tool_calls", form.field, schemas):
            if ends_in_call:
                found += _calls(form, body, value)
            else:
                found += [_NOT_IN_FORM for _ in regex.finditer(form.start, body)]
    except (ValueError, KeyError, TypeError, RecursionError):
        return [_NOT_IN_FORM]
    return [*found[:-1], _CUT_OFF] if is_cut and ends_in_call else found


def read_reply(text: str, forms: Sequence[CallForm], tools: Any, *, is_cut: bool, turn_end: str) -> Reply:
    """Reads a reply's text, which has its special tokens but not the end of its turn.

    The first form that finds a call counts. If none does, the first form's reasons are given.
    """
    reasoning, said = split_thinking(text)
    errors: list[str] = []
    for form in forms:
        found = find_calls(said + turn_end if form.needs_turn_end else said, form, tools, is_cut=is_cut)
        calls = [each for each in found if isinstance(each, ToolCall)]
        reasons = [each for each in found if isinstance(each, str)][:MAX_ERRORS]
        if calls:
            first = regex.search(form.start, said, flags=regex.DOTALL)
            before = text[: len(text) - len(said) + (first.start() if first else 0)]
            return Reply(text if reasons else before, reasoning, calls, reasons)
        if form is forms[0]:
            errors = reasons
    is_still_thinking = not (said or is_cut or text.endswith(THINKING_MARKERS))
    if forms and is_still_thinking and regex.search(forms[0].start, text):
        errors = [_IN_THINKING]
    return Reply(text, reasoning, (), errors)
