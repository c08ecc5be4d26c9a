"""Turns rows into the examples of an SFTRun, in the forms that TRL takes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Self

from grpo_api.base import Json
from grpo_api.sft import Examples
from grpo_trainer.core.errors import NoChatTemplate, RunFailure
from grpo_trainer.data.cells import BadCell, Row, is_empty, spellings
from grpo_trainer.data.messages import (
    TOOLS_COLUMN,
    Messages,
    plain_text,
    read_messages,
    read_tools,
    says_something,
    with_system_prompt,
)
from grpo_trainer.data.rows import BadRows, Rows, require_column, require_rows
from grpo_trainer.data.template import Template, TemplateFailure, prefill_of

_USUAL: tuple[dict[str, str], ...] = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "completion": "completion"},
    {"text": "text"},
)
_ROLES = {"prompt": "user", "completion": "assistant"}
_ROWS_PROBED = 1000


def _named_columns(dataset: Examples) -> dict[str, str]:
    chosen = {
        "messages": dataset.messages_column,
        "prompt": dataset.prompt_column,
        "completion": dataset.completion_column,
        "text": dataset.text_column,
    }
    return {key: column for key, column in chosen.items() if column}


def example_columns(dataset: Examples) -> list[str]:
    """The columns that the run may read, for `load_rows`."""
    return [*_named_columns(dataset).values()] or [column for form in _USUAL for column in form.values()]


def columns_of(rows: Rows, dataset: Examples) -> dict[str, str]:
    """The columns that hold the examples, by TRL's name for each."""
    require_rows(rows, dataset)
    usual = (form for form in _USUAL if all(spellings(column, rows.columns) for column in form.values()))
    columns = _named_columns(dataset) or next(usual, {})
    for key, column in columns.items():
        require_column(rows, column, f"Set spec.dataset.{key}Column")
    if not columns:
        require_column(rows, "messages", "Set spec.dataset.messagesColumn, textColumn or promptColumn")
    return columns


@dataclass(frozen=True)
class Example:
    """Holds one row as SFT trains on it."""

    index: int
    """The position of its row."""
    fields: Json
    """The example in the form that TRL takes."""
    prompt: str
    """As the tokenizer gets it. Empty if the whole counts in the loss."""
    whole: str


@dataclass
class ExampleReader:
    """Iterates over the examples in a data set's rows."""

    rows: Rows
    columns: dict[str, str]
    """By TRL's name for each."""
    system_prompt: str | None
    template: Template
    template_args: Json | None
    bad: BadRows = field(default_factory=BadRows)
    """Those that the last iteration has passed over."""

    @classmethod
    def of(cls, rows: Rows, dataset: Examples, tokenizer: Any, template_args: Json | None = None) -> Self:
        columns = columns_of(rows, dataset)
        if "messages" in columns and not tokenizer.chat_template:
            raise NoChatTemplate
        for_chats = {
            "spec.dataset.systemPrompt: plain text has no system message": dataset.system_prompt,
            "spec.model.chatTemplateArgs: plain text gets no chat template": template_args,
        }
        for cause, is_set in for_chats.items():
            if is_set and ("text" in columns or not tokenizer.chat_template):
                fix = "Remove it, or train on messages or prompts with a chat template"
                raise RunFailure("InvalidSpec", f"{cause}. {fix}.")
        return cls(rows, columns, dataset.system_prompt, Template(tokenizer, template_args), template_args)

    @property
    def _uses_template(self) -> bool:
        return bool(self.template.tokenizer.chat_template) and "text" not in self.columns

    @cached_property
    def _has_rendered_prompts(self) -> bool:
        """TRL takes either messages or text, so one such prompt makes text of all."""
        column = self.columns.get("prompt")
        if not column:
            return False
        for row in islice(self.rows.select(column), _ROWS_PROBED):
            try:
                messages = read_messages(row.get(column), "user")
                if messages and self.template.rendered_question(messages):
                    return True
            except (BadCell, TemplateFailure):
                continue
        return False

    @property
    def is_chat(self) -> bool:
        """Whether TRL gets messages, and not text."""
        return self._uses_template and not self._has_rendered_prompts

    @property
    def has_tools(self) -> bool:
        return self.is_chat and self.rows.has(TOOLS_COLUMN)

    def _cell(self, key: str, row: Row) -> Any:
        column = self.columns[key]
        value = row.get(column)
        try:
            if self._uses_template:
                return read_messages(value, _ROLES.get(key))
            if not (is_empty(value) or isinstance(value, str | int | float)):
                raise BadCell("it must be text, as there is no chat template to apply")
            return "" if is_empty(value) else plain_text(value)
        except BadCell as error:
            raise BadCell(f"{column!r} is no example: {error}") from None

    def _chat(self, index: int, cells: dict[str, Messages], tools: Any) -> Example:
        prompt, completion = cells.get("prompt", []), cells.get("completion") or cells["messages"]
        if prompt and self.template.rendered_question(prompt):
            raise BadCell(
                f"its prompt is already in the chat template's form, unlike the first {_ROWS_PROBED:,}. "
                "Write all prompts in one form"
            )
        if prompt and (prefill := prefill_of(prompt)) is not None and completion[0]["role"] == "assistant":
            first = completion[0] | {"content": prefill + completion[0]["content"]}
            prompt, completion = prompt[:-1], [first, *completion[1:]]
        fields: Json = {"prompt": prompt, "completion": completion} if prompt else {"messages": completion}
        if self.has_tools:
            fields["tools"] = json.dumps(tools)
        if self.template_args:
            fields["chat_template_kwargs"] = self.template_args
        whole = self.template.render(prompt + completion, tools, for_generation=False)
        return Example(index, fields, self.template.render(prompt, tools) if prompt else "", whole)

    @cached_property
    def _added_bos(self) -> str:
        """The token that TRL's call of the tokenizer puts before text."""
        tokenizer = self.template.tokenizer
        return str(tokenizer.bos_token) if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""

    def _rendered(self, index: int, cells: dict[str, Messages], tools: Any) -> Example:
        answer, *others = cells["completion"]
        if others or answer.get("tool_calls"):
            raise BadCell("a prompt in the chat template's form needs one text as its completion")
        prompt = self.template.text(cells["prompt"], tools).removeprefix(self._added_bos)
        end = self.template.markers.answer_end.strip()
        completion = answer["content"].rstrip().removesuffix(end) + end
        return Example(index, {"prompt": prompt, "completion": completion}, prompt, prompt + completion)

    def _example(self, index: int, row: Row) -> Example | None:
        """None for a row with nothing to learn from."""
        cells = {key: self._cell(key, row) for key in self.columns}
        if not all(cells.values()):
            return None
        if not self._uses_template:
            return Example(index, cells, cells.get("prompt", ""), "".join(cells.values()))
        answers = [each for each in cells.get("messages", ()) if each["role"] == "assistant"]
        if answers and not any(map(says_something, answers)):
            return None
        first = "prompt" if "prompt" in cells else "messages"
        cells[first] = with_system_prompt(cells[first], self.system_prompt)
        make = self._chat if self.is_chat else self._rendered
        return make(index, cells, read_tools(row.get(TOOLS_COLUMN)))

    def __iter__(self) -> Iterator[Example]:
        """Passes over empty rows and bad ones. Raises RunFailure if that leaves none."""
        self.bad, reason, count = BadRows(), "InvalidData", 0
        for index, row in enumerate(self.rows.select(*self.columns.values(), TOOLS_COLUMN)):
            try:
                if example := self._example(index, row):
                    count += 1
                    yield example
            except BadCell as error:
                self.bad.add(f"{self.rows.place(index)}: {error}.")
            except TemplateFailure as error:
                self.bad.add(f"{self.rows.place(index)}: the chat template fails on it: {error.cause}.")
                reason = error.reason
        if not count and self.bad.count:
            raise RunFailure(reason, f"No row of the data set can be used. {self.bad}")
        if not count:
            raise RunFailure(
                "EmptyDataset", "Every row of the data set is empty. Check the columns of spec.dataset."
            )
