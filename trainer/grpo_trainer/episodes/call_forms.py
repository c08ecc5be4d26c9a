"""The forms in which model families write tool calls, as fields of Transformers' response templates."""

# ruff: noqa: RUF001  (DeepSeek's tokens have wide bars)

import re
from dataclasses import dataclass
from typing import Any

from grpo_api.base import Json


@dataclass(frozen=True)
class CallForm:
    """A form says how one family of models writes a call."""

    name: str
    start: str
    """This pattern matches where a call is tried, however badly it goes on."""
    field: Json
    """The field `tool_calls` of a response template."""
    rest: str | None = None
    """In an XML form, this is all that a whole call holds beside its arguments."""
    needs_turn_end: bool = False
    """Its patterns may look for the token that ends a turn."""


# A model may repeat one piece up to its limit of tokens, so no pattern may search to the end for each piece.
_WHOLE = {"function": "{content}"}
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_DEEPSEEK_CALL = r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
_DEEPSEEK_START = f"{_DEEPSEEK_CALL}|<｜tool▁calls▁begin｜>"
# Only the template's own line breaks go. The indentation of code is part of the argument.
_XML_ARGUMENT = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>"
_LLAMA_START = (
    r'<\|python_tag\|>|(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
)


def _json_field(opening: str, closing: str | None, transform: Json) -> Json:
    """Text that is no JSON comes through as text, so that one bad call does not hide the others."""
    field = {"open_pattern": opening, "content": "json", "content_args": {"allow_non_json": True}}
    return field | {"transform": transform} | ({"close_pattern": closing} if closing else {})


HERMES = CallForm("hermes", "<tool_call>", _json_field("<tool_call>", "</tool_call>|(?=<tool_call>)", _WHOLE))

FORMS = (
    HERMES,
    CallForm(
        "qwen_xml",
        "<tool_call>",
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^\n<>]+)>",
            "close_pattern": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": _XML_ARGUMENT},
            "transform": _NAMED,
        },
        rest="</function>",
    ),
    CallForm("mistral_json", r"\[TOOL_CALLS\]", _json_field(r"\[TOOL_CALLS\]", None, _WHOLE)),
    CallForm(
        "mistral_args",
        r"\[TOOL_CALLS\]",
        _json_field(
            r"\[TOOL_CALLS\](?P<name>[^\[]++)(?:\[CALL_ID\])?(?P<id>[^\[]*)\[ARGS\]",
            r"(?=\[TOOL_CALLS\])",
            {"id": "{id}", **_NAMED},
        ),
    ),
    CallForm(
        "deepseek_v3",
        _DEEPSEEK_START,
        _json_field(
            rf"{_DEEPSEEK_CALL}function<｜tool▁sep｜>(?P<name>[^\n<]+)\n```json",
            r"(?:```\s*)?<｜tool▁call▁end｜>",
            _NAMED,
        ),
    ),
    CallForm(
        "deepseek_v3_1",
        _DEEPSEEK_START,
        _json_field(f"{_DEEPSEEK_CALL}(?P<name>[^<]+)<｜tool▁sep｜>", "<｜tool▁call▁end｜>", _NAMED),
    ),
    CallForm("llama3", _LLAMA_START, _json_field(_LLAMA_START, None, _WHOLE)),
)


def own_form(response_template: Any) -> CallForm | None:
    """Gives the form that a tokenizer's own response template describes, if it has calls."""
    fields = response_template.get("fields") if isinstance(response_template, dict) else None
    field = fields.get("tool_calls") if isinstance(fields, dict) else None
    if not isinstance(field, dict):
        return None
    literals = [field["open"]] if isinstance(field.get("open"), str) else field.get("open") or []
    start = field.get("open_pattern") or "|".join(map(re.escape, literals))
    if field.get("content") == "json":
        field = field | {"content_args": field.get("content_args", {}) | {"allow_non_json": True}}
    return CallForm("response_template", start, field, needs_turn_end=True) if start else None
