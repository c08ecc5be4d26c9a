"""Reads chat messages and tools, in the forms that data sets have, into the form that templates take."""

import json
import re
from typing import Any

from grpo_api.base import Json
from grpo_trainer.data.cells import BadCell, is_empty, unpacked

Messages = list[Json]
"""Each has a `role` and a text `content`."""

TOOLS_COLUMN = "tools"

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
} | {role: role for role in ("system", "user", "assistant", "tool")}
_TEXT_PARTS = ("text", "input_text", "output_text")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def _without_none(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, and templates ask for keys."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value


def _structure(value: Any) -> Any:
    """JSON text is taken as it is, since each null in it was meant."""
    return unpacked(value) if isinstance(value, str) else _without_none(value)


def plain_text(value: object) -> str:
    """The value as text that a tokenizer takes. Raises BadCell."""
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadCell("the text has half of a surrogate pair, such as a cut emoji. Remove it") from None
    return text


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise BadCell("each part of a message's content must be text")
    kind = part.get("type") or next((key for key in _without_none(part) if key != "text"), "text")
    if kind not in _TEXT_PARTS:
        raise BadCell(
            f"a message has a part of the type {kind!r:.40}, but the content must be text. Images, audio and "
            "video are not supported"
        )
    if not isinstance(part.get("text"), str):
        raise BadCell("a text part of a message has no `text`")
    return str(part["text"])


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not data of its own."""
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in kinds for part in content
    )


def _content(content: Any, role: str) -> str:
    if role == "tool" and isinstance(content, list | dict) and not _is_parts(content):
        return plain_text(json.dumps(_without_none(content), ensure_ascii=False, default=str))
    if isinstance(content, list | dict):
        return plain_text("\n".join(map(_part, content if isinstance(content, list) else [content])))
    if not isinstance(content, str | int | float | None):
        raise BadCell("the content of each message must be text")
    return "" if content is None else plain_text(content)


def _call(given: Any) -> Json:
    call = _structure(given)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadCell("each tool call needs the `name` of its function")
    arguments = unpacked(function.get("arguments") or function.get("parameters") or {})
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _role(raw: Any) -> Any:
    return (raw.get("role") or raw.get("from")) if isinstance(raw, dict) else None


def read_message(raw: Any) -> Json:
    """One message, in OpenAI's form or in ShareGPT's. Keys that are not known are kept for the template."""
    if not isinstance(written := _role(raw), str):
        raise BadCell("each message needs a role and a content")
    raw = {key: value for key, value in raw.items() if value is not None}
    role = _ROLES.get(written.strip().lower(), written)
    content, calls = raw.get("content", raw.get("value")), unpacked(raw.get("tool_calls"))
    if written == "function_call":
        content, calls = None, unpacked(content)
    others = {k: v for k, v in raw.items() if k not in ("role", "from", "content", "value", "tool_calls")}
    message = {"role": role, "content": _content(content, role), **others}
    if not is_empty(calls):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return message


def _has_speaker(raw: Json) -> bool:
    """`from` and `value` are also the keys of payments and of a graph's edges."""
    return {"role", "content"} <= raw.keys() or str(_role(raw)).strip().lower() in _ROLES


def holds_messages(value: Any) -> Any:
    """The list of messages in a cell, as it is written. None if the cell holds anything else."""
    raw_messages = unpacked(value)
    raw_messages = [raw_messages] if isinstance(value, dict) else raw_messages
    if not (isinstance(raw_messages, list) and raw_messages):
        return None
    # Text, such as a question about a list of flights, may be JSON by chance.
    is_chat = all(_role(raw) and {"content", "value", "tool_calls"} & raw.keys() for raw in raw_messages)
    if (is_chat and any(map(_has_speaker, raw_messages))) or not isinstance(value, str):
        return raw_messages
    return None


def read_messages(value: Any, role: str | None) -> Messages:
    """The messages of a cell. Text becomes one message of `role`, if there is one. Raises BadCell.

    There are none if the cell is empty, or if all that the user says in it is.
    """
    if is_empty(value) or (isinstance(value, str) and not role and unpacked(value) == []):
        return []
    if (raw_messages := holds_messages(value)) is None:
        if isinstance(value, str) and _STARTS_AS_MESSAGES.match(value) and _is_broken_list(value):
            raise BadCell("it starts as a list of messages, but is not valid JSON. Write it with json.dumps")
        if not (role and isinstance(value, str | int | float)):
            raise BadCell(f"it must be {'text, or ' if role else ''}a list of messages")
        raw_messages = [{"role": role, "content": value}]
    messages = list(map(read_message, raw_messages))
    if not all({"content", "value", "tool_calls"} & raw.keys() for raw in raw_messages):
        raise BadCell("each message needs a role and a content")
    asked = [message for message in messages if message["role"] == "user"] or messages
    return messages if any(map(says_something, asked)) else []


def _is_broken_list(text: str) -> bool:
    """A list that is followed by a question about it is ordinary text."""
    return text.rstrip().endswith("}]") and isinstance(unpacked(text), str)


def completion_text(value: Any) -> str:
    """The model's text in a cell that holds it alone, or as the last of some messages. Raises BadCell."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    last = value[-1] if isinstance(value, list) and value else value
    content = last.get("content", last.get("value")) if isinstance(last, dict) else None
    if content is None:
        raise BadCell(
            f"`completion` is {json.dumps(value, default=str):.60}. Give one text, which may be empty, or "
            "chat messages of which the last has the text as `content`"
        )
    return content if isinstance(content, str) else _content(content, "assistant")


def says_something(message: Json) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def with_system_prompt(messages: Messages, system_prompt: str | None) -> Messages:
    if not (system_prompt and messages) or messages[0]["role"] in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def _tool(given: Any) -> Any:
    tool = unpacked(given)
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if isinstance(function, dict) and "parameters" in function:
        function["parameters"] = unpacked(function["parameters"])
    return tool


def read_tools(value: Any) -> list[Json] | None:
    """The tools that a cell describes. None if it has none, as when the column is about something else."""
    tools = _structure(value)
    if isinstance(tools, str) and re.match(r"\s*\[\s*\{", tools):
        raise BadCell(f"the column {TOOLS_COLUMN!r} starts as a list of tools, but is not valid JSON")
    described = list(map(_tool, tools if isinstance(tools, list) else [tools]))
    return described if described and all(isinstance(tool, dict) for tool in described) else None
