"""How the model writes an action, as follows from the server's schema, and how its text becomes one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_api.base import Json
from grpo_trainer.core.errors import RewardError

_MCP_TYPES = ("call_tool", "list_tools")
# A field with no bounds, of one of these types, is explained in words.
_PLAIN_KEYS = {"type", "title", "description", "default"}
_PLAIN_KINDS = {"integer": "a whole number", "number": "a number", "boolean": "true or false"}


class Unreadable(ValueError):
    """The text is no action. The model is shown the message."""


class ActionForm(Protocol):
    @property
    def explanation(self) -> str:
        """Tells the model what to write."""

    @property
    def names(self) -> Sequence[str] | None:
        """All the actions, if the schema lists them."""

    def action(self, text: str) -> Json:
        """Raises Unreadable."""


def _decoded(text: str) -> Any:
    try:
        value = json.loads(text)
        # A server cannot send back infinity or half a character, so the step's low reward would be lost.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not JSON ({error})") from None
    return value


def _object(text: str, keys: Sequence[str] | None) -> Json:
    if not isinstance(value := _decoded(text), dict):
        raise Unreadable("it is not a JSON object")
    if keys is not None and (unknown := [key for key in value if key not in keys]):
        raise Unreadable(f"it has {unknown[0]!r:.100}, and may have only {', '.join(keys)}")
    return value


def _without_titles(schema: Any) -> Any:
    """Titles repeat the names. A field that is itself called title has an object as its value, and stays."""
    if isinstance(schema, list):
        return list(map(_without_titles, schema))
    if not isinstance(schema, dict):
        return schema
    return {k: _without_titles(v) for k, v in schema.items() if not (k == "title" and isinstance(v, str))}


def _shown(schema: Json) -> str:
    return json.dumps(_without_titles(schema), ensure_ascii=False)


@dataclass(frozen=True)
class OneField:
    """The model writes the value of one field: text as it is, and anything else as JSON."""

    field: str
    is_text: bool
    explanation: str
    names: Sequence[str] | None

    def action(self, text: str) -> Json:
        return {self.field: text if self.is_text else _decoded(text)}


@dataclass(frozen=True)
class JsonObject:
    fields: Sequence[str] | None
    """None takes any."""
    explanation: str
    names = None

    def action(self, text: str) -> Json:
        return _object(text, self.fields)


@dataclass(frozen=True)
class ToolCall:
    """The actions of an environment that is built on MCP are calls of its tools."""

    tools: Sequence[Json]
    names = None

    @property
    def explanation(self) -> str:
        lines = (
            f"{tool['name']}: {tool.get('description') or ''} Takes {_shown(tool.get('inputSchema', {}))}"
            for tool in self.tools
        )
        form = '{"name": "the tool", "arguments": {...}}'
        return "\n".join((f"An action calls one of these tools, and is written as {form}.", *lines))

    def action(self, text: str) -> Json:
        call = _object(text, ("name", "arguments"))
        return {"type": "call_tool", "tool_name": call.get("name"), "arguments": call.get("arguments", {})}


def _fields(schema: Json) -> Json:
    """Every action has `metadata`, which is for clients and not for the model."""
    return {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}


def _alternatives(field: Json, schema: Json) -> Iterator[Json]:
    """Yields what a field's value may be, other than null."""
    if "$ref" in field:
        yield schema.get("$defs", {}).get(field["$ref"].rpartition("/")[2], {})
    elif several := field.get("anyOf") or field.get("oneOf") or field.get("allOf"):
        for each in several:
            yield from _alternatives(each, schema)
    elif field.get("type") != "null":
        yield field


def _choices(field: Json, schema: Json) -> list[Any] | None:
    kinds = list(_alternatives(field, schema))
    return [value for kind in kinds for value in kind["enum"]] if all("enum" in k for k in kinds) else None


def _with_definitions(part: Json, schema: Json) -> Json:
    return part | {"$defs": schema["$defs"]} if '"$ref"' in json.dumps(part) and "$defs" in schema else part


def _one_field(name: str, field: Json, schema: Json) -> OneField:
    is_text = any(kind.get("type", "string") == "string" for kind in _alternatives(field, schema))
    choices, meaning = _choices(field, schema), field.get("description") or name
    names = [each if isinstance(each, str) else json.dumps(each) for each in choices] if choices else None
    if is_text or names:
        return OneField(name, is_text, f"An action is: {meaning}", names)
    if field.keys() <= _PLAIN_KEYS and (kind := _PLAIN_KINDS.get(str(field.get("type")))):
        return OneField(name, False, f"An action is {kind}: {meaning}", None)
    shown = _shown(_with_definitions(field, schema))
    return OneField(name, False, f"An action is the {name}, as JSON of this schema: {shown}", None)


def _usual_fields(schema: Json) -> list[str]:
    """One required field is enough, unless it picks a kind of action, whose details the others then hold."""
    fields, required = _fields(schema), schema.get("required", [])
    is_enough = len(required) == 1 and required[0] in fields and not _choices(fields[required[0]], schema)
    return list(required if is_enough else fields)


def takes_tool_calls(schema: Json) -> bool:
    """Such a server names one of MCP's actions, or the base class, which has no fields."""
    fields = _fields(schema)
    return fields.get("type", {}).get("const") in _MCP_TYPES or ("properties" in schema and not fields)


def form_of(schema: Json, chosen: Sequence[str] | None) -> ActionForm:
    """`chosen` is the spec's `actionFields`. Raises RewardError if the schema does not allow them."""
    fields, required = _fields(schema), schema.get("required", [])
    names = list(dict.fromkeys(chosen or _usual_fields(schema)))
    if unknown := [name for name in names if name not in fields]:
        known = ", ".join(fields) or "none that can be chosen"
        raise RewardError(f"actionFields: the server's actions have no {unknown[0]}. They have {known}")
    if missing := [name for name in required if name not in names]:
        raise RewardError(f"actionFields: the server's actions need {missing[0]}. Add it")
    if len(names) == 1:
        return _one_field(names[0], fields[names[0]], schema)
    own = {"properties": {name: fields[name] for name in names}, "required": required}
    shown = _shown(_with_definitions(own, schema) if names else schema)
    return JsonObject(names or None, f"An action is a JSON object of this schema: {shown}")
