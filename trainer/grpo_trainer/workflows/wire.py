"""The requests and replies of OpenAI's chat completions, as far as a text model has them."""

import json
import re
import time
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from grpo_api.base import Json
from grpo_trainer.core.rollout import Rollout, seed_of
from grpo_trainer.data.messages import read_message
from grpo_trainer.episodes.replies import THINKING_MARKERS, Reply
from grpo_trainer.workflows import MODEL

MAX_CHOICES = 16

_ASKS_FOR_JSON = "Give your final answer as JSON alone, which follows this schema:"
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
        message = read_message(self.model_dump(exclude_none=True) | {"role": role})
        if any(marker in message["content"] for marker in THINKING_MARKERS):
            message.pop("reasoning_content", None)  # a template would write the thinking twice
        return message


def gist(message: Json) -> Json:
    """Gives what must be the same in a message that is sent back. Clients add and drop other keys."""
    if message["role"] != "assistant":
        return message
    return {"content": message["content"], "tool_calls": message.get("tool_calls")}


class _Schema(BaseModel):
    description: str | None = None
    schema_: Json = Field(default_factory=dict, alias="schema")


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs `json_schema`, with the schema under `schema`")
        return self


class _Named(BaseModel):
    name: str


class _NamedChoice(BaseModel):
    type: Literal["function"]
    function: _Named


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Call(BaseModel):
    """A call is a request for a chat completion.

    Settings of sampling are passed over: the loss holds only for tokens drawn with the run's own.
    """

    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    tools: list[Json] | None = None
    tool_choice: _NamedChoice | Literal["auto", "none", "required"] | None = None
    response_format: _Format | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @model_validator(mode="after")
    def _forces_a_given_tool(self) -> Self:
        functions = [tool.get("function", tool) for tool in self.tools or ()]
        names = [function.get("name") for function in functions if isinstance(function, dict)]
        if self.forces_call and not names:
            raise ValueError("tool_choice asks for a call, but there are no tools. Give `tools`")
        if self.forced_tool is not None and self.forced_tool not in names:
            raise ValueError(f"tool_choice names {self.forced_tool!r:.80}. Name one of `tools`")
        return self

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def callable_tools(self) -> list[Json] | None:
        return None if self.tool_choice == "none" else self.tools

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def forced_tool(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, _NamedChoice) else None

    @property
    def wants_json(self) -> bool:
        return self.response_format is not None and self.response_format.type != "text"

    @property
    def json_opening(self) -> str:
        """This is the text that a reply in the `response_format` must start with, unless it may be a call."""
        wanted = self.response_format
        if not (wanted and self.wants_json) or self.callable_tools:
            return ""
        kind = wanted.json_schema.schema_.get("type") if wanted.json_schema else "object"
        return "{" if kind == "object" else "[" if kind == "array" else ""

    def for_template(self) -> list[Json]:
        """Gives the messages. A schema joins the first of the user's, which later calls have too."""
        messages = [message.for_template() for message in self.messages]
        wanted = self.response_format
        if wanted and wanted.type == "json_schema" and wanted.json_schema:
            schema = json.dumps(wanted.json_schema.schema_, ensure_ascii=False)
            lines = [_ASKS_FOR_JSON, schema, wanted.json_schema.description]
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] += "\n\n" + "\n".join(filter(None, lines))
        return messages


def call_id(identity: int, place: int) -> str:
    """Makes the id of a tool call. Mistral's templates take nothing but nine letters and digits."""
    return f"{seed_of(identity, place):014x}"[:9]


def message_of(reply: Reply, identity: int, earlier: Sequence[Json]) -> Json:
    """Writes a reply as a message. A call keeps the id that the model gave it, if that is new and fits."""
    taken = {call.get("id") for message in earlier for call in message.get("tool_calls", ())}
    calls = []
    for place, call in enumerate(reply.calls):
        fits = call.id not in taken and re.fullmatch("[A-Za-z0-9]{9}", call.id or "")
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        calls.append(
            {"id": call.id if fits else call_id(identity, place), "type": "function", "function": function}
        )
        taken.add(call.id)
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls:
        message |= {"content": reply.content or None, "tool_calls": calls}
    return message


def choice_of(index: int, message: Json, errors: Sequence[str], *, is_cut: bool) -> Json:
    reason = "length" if is_cut else "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": index, "message": message, "finish_reason": reason}
    return choice | {"tool_call_errors": list(errors)} if errors else choice


def completion(choices: Sequence[Json], rollouts: Sequence[Rollout], identity: int) -> Json:
    read, written = len(rollouts[0].prompt_ids), sum(len(each.completion_ids) for each in rollouts)
    return {
        "id": f"chatcmpl-{identity:x}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _as_delta(choice: Json) -> Json:
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(delta["tool_calls"])]
    return {key: value for key, value in choice.items() if key != "message"} | {"delta": delta}


def as_events(whole: Json, call: Call) -> str:
    """Writes a completion as a stream, with a chunk for each choice. The last chunk has the usage."""
    parts = [[_as_delta(choice)] for choice in whole["choices"]]
    if call.stream_options and call.stream_options.include_usage:
        parts.append([])
    chunks = [whole | {"object": "chat.completion.chunk", "choices": part, "usage": None} for part in parts]
    chunks[-1]["usage"] = whole["usage"]
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
