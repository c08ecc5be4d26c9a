"""Turns rows into the examples of an SFTRun, in the forms that TRL takes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.sft import Examples
from grpo_trainer.data.rows import Row, Rows, is_empty, require_column, require_rows
from grpo_trainer.failures import NoChatTemplate, RunFailure

_USUAL: tuple[dict[str, str], ...] = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "completion": "completion"},
    {"text": "text"},
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _turn(turn: Any) -> Json:
    if isinstance(turn, dict) and "role" not in turn and "from" in turn:
        turn = {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
    if not (isinstance(turn, dict) and isinstance(turn.get("role"), str)):
        raise TypeError("each message needs a role and a content")
    if not (isinstance(turn.get("content"), str) or turn.get("tool_calls")):
        raise TypeError("the content of each message must be text")
    # Arrow gives every message the keys of all, and a template asks whether a key is there.
    return {"content": ""} | {key: value for key, value in turn.items() if value is not None}


def _messages(value: Any, role: str | None) -> list[Json]:
    """Text becomes one message of `role`, if there is one."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # as a CSV cell holds messages
        try:
            return _messages(json.loads(value), None) or _messages(None, None)
        except (ValueError, TypeError):
            pass
    if role and isinstance(value, str | int | float):
        return [{"role": role, "content": str(value)}]
    if not isinstance(value, list):
        raise TypeError(f"it must be {'text, or ' if role else ''}a list of messages")
    return list(map(_turn, value))


@dataclass(frozen=True)
class ExampleReader:
    rows: Rows
    columns: dict[str, str]
    """By TRL's name for each."""
    system_prompt: str | None
    has_template: bool
    template_args: Json | None

    @classmethod
    def of(
        cls, rows: Rows, dataset: Examples, *, has_template: bool, template_args: Json | None = None
    ) -> Self:
        require_rows(rows, dataset)
        chosen = {
            "messages": dataset.messages_column,
            "prompt": dataset.prompt_column,
            "completion": dataset.completion_column,
            "text": dataset.text_column,
        }
        columns = {key: column for key, column in chosen.items() if column}
        for key, column in columns.items():
            require_column(rows, column, f"Set spec.dataset.{key}Column")
        columns = columns or next((form for form in _USUAL if {*form.values()} <= {*rows.columns}), {})
        if not columns:
            require_column(rows, "messages", "Set spec.dataset.messagesColumn, textColumn or promptColumn")
        if "messages" in columns and not has_template:
            raise NoChatTemplate
        for_chats = {
            "spec.dataset.systemPrompt: plain text has no system message": dataset.system_prompt,
            "spec.model.chatTemplateArgs: plain text gets no chat template": template_args,
        }
        for cause, is_set in for_chats.items():
            if is_set and ("text" in columns or not has_template):
                fix = "Remove it, or train on messages or prompts with a chat template"
                raise RunFailure("InvalidSpec", f"{cause}. {fix}.")
        return cls(rows, columns, dataset.system_prompt, has_template, template_args)

    @property
    def is_chat(self) -> bool:
        return self.has_template and "text" not in self.columns

    @property
    def has_tools(self) -> bool:
        return self.is_chat and "tools" in self.rows.columns

    def _value(self, key: str, value: Any) -> Any:
        if not self.is_chat:
            if not isinstance(value, str | int | float):
                raise TypeError("it must be text, as there is no chat template to apply")
            return str(value)
        messages = _messages(value, {"prompt": "user", "completion": "assistant"}.get(key))
        if key != "completion" and self.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def example(self, index: int) -> Json | None:
        """None for a row with nothing to learn from."""
        row: Row = self.rows[index]
        if any(is_empty(row[column]) for column in self.columns.values()):
            return None
        example = {}
        for key, column in self.columns.items():
            try:
                example[key] = self._value(key, row[column])
            except TypeError as error:
                raise InputError(f"{self.rows.place(index)}: {column!r} is no example: {error}.") from None
        if self.has_tools:
            tools = row["tools"]
            example["tools"] = tools if isinstance(tools, str) and tools else json.dumps(tools or None)
        return example | ({"chat_template_kwargs": self.template_args} if self.template_args else {})

    def __iter__(self) -> Iterator[Json]:
        return filter(None, map(self.example, range(len(self.rows))))
