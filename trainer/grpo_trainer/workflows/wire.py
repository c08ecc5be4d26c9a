"""The requests and replies of OpenAI's chat completions, as far as a text model has them."""

import contextlib
import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from grpo_api.base import Json
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.data.messages import read_message
from grpo_trainer.workflows import MODEL

_TOOL_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | Json


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return read_message(self.model_dump(exclude_none=True) | {"role": role})


class _Format(BaseModel):
    type: Literal["text"]


class Call(BaseModel):
    """A call is a request for a chat completion.

    Settings of sampling are passed over: the loss holds only for tokens drawn with the run's own.
    """

    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: _Format | None = None
    n: Literal[1] | None = None
    stream: bool | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def _tool_calls(text: str, prefix: str) -> Iterator[Json]:
    """Finds calls in the form that Qwen and Hermes write. One that is no JSON stays text."""
    for at, found in enumerate(_TOOL_CALL.finditer(text)):
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            call = json.loads(found[1])
            function = {"name": str(call["name"]), "arguments": json.dumps(call.get("arguments", {}))}
            yield {"id": f"call_{prefix}_{at}", "type": "function", "function": function}


def message_of(text: str, call: Call, identity: str) -> Json:
    text = text[: min((text.index(stop) for stop in call.stops if stop in text), default=len(text))]
    if call.tools and call.tool_choice != "none" and (calls := list(_tool_calls(text, identity))):
        return {
            "role": "assistant",
            "content": text.partition("<tool_call>")[0].strip() or None,
            "tool_calls": calls,
        }
    return {"role": "assistant", "content": text}


def completion(message: Json, rollout: Rollout, identity: str) -> Json:
    reason = "length" if rollout.is_cut else "tool_calls" if "tool_calls" in message else "stop"
    read, written = len(rollout.prompt_ids), len(rollout.completion_ids)
    return {
        "id": f"chatcmpl-{identity}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def as_events(whole: Json) -> str:
    """Writes a completion as a stream of one chunk."""
    (choice,) = whole["choices"]
    calls: Sequence[Any] = choice["message"].get("tool_calls", ())
    delta = choice["message"] | (
        {"tool_calls": [call | {"index": at} for at, call in enumerate(calls)]} if calls else {}
    )
    part = {"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}
    chunk = whole | {"object": "chat.completion.chunk", "choices": [part]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
