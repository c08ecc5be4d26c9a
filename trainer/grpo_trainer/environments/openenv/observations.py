"""Turns what an OpenEnv server sends into the text that the model reads."""

import json
from collections.abc import Sequence
from typing import Any

from grpo_api.base import Json

_NOTHING = "Nothing is shown."
_MAX_REASON_CHARS = 500


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tool_result(result: Any) -> str:
    blocks = result.get("content") if isinstance(result, dict) else None
    if not isinstance(blocks, list):
        return _text(result)
    return "\n".join(str(each["text"]) for each in blocks if isinstance(each, dict) and "text" in each)


def shown(observation: Json, chosen: Sequence[str] | None) -> str:
    """`chosen` is the spec's `observationFields`.

    By default `metadata` is kept from the model, as it may hold the solution, unless there is nothing else.
    """
    if chosen:
        fields = {name: observation.get(name) for name in chosen}
    else:
        own = {name: value for name, value in observation.items() if name != "metadata"}
        fields = own or observation.get("metadata") or {}
    if "tool_name" in observation and "result" in observation:
        fields = {name: value for name, value in fields.items() if chosen or name != "tool_name"}
        if fields.get("result") is not None:
            fields["result"] = _tool_result(fields["result"])
    filled = {name: _text(value) for name, value in fields.items() if value not in (None, "")}
    if len(filled) == 1 and (len(fields) == 1 or "result" in filled):
        return next(iter(filled.values()))
    lines = (f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in filled.items())
    return "\n".join(lines) or _NOTHING


def reason_in(error: Json) -> str:
    """Says why the server has refused a message."""
    faults = [
        f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in error.get("errors") or ()
    ]
    return ("; ".join(faults) or str(error.get("message")))[:_MAX_REASON_CHARS]
