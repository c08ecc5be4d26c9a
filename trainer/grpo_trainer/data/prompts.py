"""Turns rows into chat prompts, and leaves out those that cannot be trained on."""

from array import array
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import tee
from typing import Any

from grpo_api.base import Json
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Dataset
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.cells import BadCell, Row, spellings
from grpo_trainer.data.messages import (
    TOOLS_COLUMN,
    Messages,
    holds_messages,
    read_messages,
    read_tools,
    with_system_prompt,
)
from grpo_trainer.data.reward_columns import COUNTDOWN_COLUMNS, required_columns
from grpo_trainer.data.rows import BadRows, Rows, load_rows, require_column, require_rows
from grpo_trainer.data.tasks import read_task, task_columns
from grpo_trainer.data.template import Template, TemplateFailure, count_tokens

__all__ = [
    "Measured",
    "Messages",
    "Prompt",
    "Prompts",
    "keep_prompts",
    "load_prompts",
    "measure_prompts",
    "needed_columns",
    "read_prompt",
    "reads_prompts",
    "select_prompts",
    "wanted_columns",
]


@dataclass(frozen=True)
class Prompt:
    """What a row asks of the model."""

    messages: Messages
    """With the system prompt. There are none in an empty row."""
    tools: list[Json] | None = None
    text: str | None = None
    """The cell as it is written, if it holds text and not messages."""

    @property
    def question(self) -> str:
        """The user's last message, which a prefill or a tool's result may follow."""
        asked = [message for message in self.messages if message["role"] == "user"] or self.messages
        return asked[-1]["content"] if asked else ""


def read_prompt(row: Row, column: str, system_prompt: str | None) -> Prompt:
    """Reads the prompt in a row's column. Raises BadCell if it holds something else."""
    value = row.get(column)
    if not (messages := read_messages(value, "user")):
        return Prompt([])
    if messages[-1].get("tool_calls"):
        raise BadCell("it ends with a tool call. Add the tool's result, or remove the call")
    if all(message["role"] == "assistant" for message in messages):
        raise BadCell("it has only the assistant's words. Add the user's message")
    text = None if holds_messages(value) else str(value)
    return Prompt(with_system_prompt(messages, system_prompt), read_tools(row.get(TOOLS_COLUMN)), text)


@dataclass(frozen=True)
class Prompts:
    """The rows that training uses, by their position in `rows`."""

    rows: Rows
    dataset: Dataset
    kept: Sequence[int]
    too_long: int
    empty: int
    bad: BadRows = field(default_factory=BadRows)

    @property
    def dropped(self) -> int:
        return len(self.rows) - len(self.kept)

    def prompt(self, index: int) -> Prompt:
        return read_prompt(self.rows[index], self.dataset.prompt_column, self.dataset.system_prompt)

    def messages(self, index: int) -> Messages:
        return self.prompt(index).messages


def reads_prompts(spec: GRPORunSpec, rows: Rows) -> bool:
    """Whether the run takes its prompts from the rows.

    Some workflows can write their own prompts, so for them the usual column may be missing.
    """
    writes_own = spec.workflow is not None and spec.workflow.name in ("solver_judge", "custom")
    return not writes_own or spec.data.prompt_column != "prompt" or bool(spellings("prompt", rows.columns))


def _other_columns(spec: GRPORunSpec) -> dict[str, str]:
    fixes = {}
    if spec.workflow and spec.workflow.name == "solver_judge":
        fixes = dict.fromkeys(COUNTDOWN_COLUMNS, "solver_judge reads it. Give that name")
    for column, label in required_columns(spec.rewards).items():
        fixes.setdefault(column, f"The reward {label} reads it. Add it, or set that reward's column")
    return fixes


def wanted_columns(spec: GRPORunSpec) -> list[str]:
    """The columns that the run names, for `load_rows`."""
    return [spec.data.prompt_column, *_other_columns(spec)]


def needed_columns(spec: GRPORunSpec, rows: Rows) -> dict[str, str]:
    """Returns the columns that the data must have, each with the `fix` for `require_column`."""
    fixes = {spec.data.prompt_column: "Set spec.dataset.promptColumn"} if reads_prompts(spec, rows) else {}
    return fixes | {column: fix for column, fix in _other_columns(spec).items() if column not in fixes}


@dataclass(frozen=True)
class Measured:
    lengths: Sequence[int]
    """The tokens of each row's prompt. An empty or bad one has 0, and one that a workflow will write 1."""
    bad: BadRows


def _texts(
    rows: Rows, spec: GRPORunSpec, template: Template, bad: BadRows, left_out: Container[int]
) -> Iterator[tuple[int, str]]:
    """Adds the rows that cannot be rendered to `bad`. If the template fails on all, the fault is its own."""
    dataset, column, rendered = spec.data, spec.data.prompt_column, 0
    failure: RunFailure | None = None
    for index, row in enumerate(rows.select(column, TOOLS_COLUMN)):
        if index in left_out:
            continue
        try:
            prompt = read_prompt(row, column, dataset.system_prompt)
            if spec.tools and prompt.messages and template.rendered_question(prompt.messages):
                raise BadCell("it is already rendered, so spec.tools cannot be shown. Give the question")
            if prompt.messages:
                yield index, template.text(prompt.messages, None if spec.tools else prompt.tools)
                rendered += 1
        except BadCell as error:
            bad.add(f"{rows.place(index)}: {column!r} is no prompt: {error}.")
        except TemplateFailure as error:
            bad.add(f"{rows.place(index)}: the chat template fails on {column!r}: {error.cause}.")
            failure = failure or RunFailure(error.reason, f"{rows.place(index)}: {error}")
    if failure and not rendered:
        raise failure


def _unusable_tasks(rows: Rows, spec: GRPORunSpec, bad: BadRows) -> set[int]:
    """Finds the rows that `end_state` cannot read, and adds them to `bad`."""
    if (reward := spec.end_state) is None or not rows.has(reward.data_column or ""):
        return set()
    found = set()
    for index, row in enumerate(rows.select(*task_columns(reward))):
        try:
            images = read_task(row, reward).images
        except BadCell as error:
            bad.add(f"{rows.place(index)} is no usable task: {error}.")
            found.add(index)
            continue
        if images and not (spec.sandbox.pods or spec.sandbox.existing_router):
            raise RunFailure(
                "InvalidSpec",
                f"{rows.place(index)} needs the image {images[0]}, and only a session in a pod can have one. "
                "Set spec.sandbox.pods, if only to {}, and run it on a cluster.",
            )
    return found


def measure_prompts(rows: Rows, spec: GRPORunSpec, tokenizer: Any) -> Measured:
    bad = BadRows()
    left_out = _unusable_tasks(rows, spec, bad)
    if not reads_prompts(spec, rows):
        return Measured(array("I", (index not in left_out for index in range(len(rows)))), bad)
    lengths = array("I", [0]) * len(rows)
    places, texts = tee(_texts(rows, spec, Template(tokenizer, spec.model.chat_template_args), bad, left_out))
    for (index, _), length in zip(places, count_tokens(tokenizer, (text for _, text in texts)), strict=True):
        lengths[index] = length
    return Measured(lengths, bad)


def keep_prompts(rows: Rows, spec: GRPORunSpec, measured: Measured) -> Prompts:
    """Drops the prompts that are empty, bad or too long. Raises RunFailure unless a whole batch is left."""
    lengths, bad, limit = measured.lengths, measured.bad, spec.max_prompt_tokens
    kept = array("Q", (index for index, length in enumerate(lengths) if 0 < length <= limit))
    empty = lengths.count(0) - bad.count
    too_long = len(rows) - len(kept) - empty - bad.count

    needed = spec.fewest_prompts
    if len(kept) >= needed:
        return Prompts(rows, spec.data, kept, too_long, empty, bad)
    fixes = ["fix those rows"] if bad.count else []
    if too_long:
        shortest = min(filter(None, lengths))
        fixes.append(f"raise spec.dataset.maxPromptTokens (the shortest prompt has {shortest})")
    fixes += ["add rows", "make the batch smaller"] if kept else ["check spec.dataset.promptColumn"]
    unreadable = f" Another {bad.count} cannot be read: {bad}" if bad.count else ""
    raise RunFailure(
        "TooFewPrompts" if kept else "InvalidData" if bad.count else "EmptyDataset",
        f"A step needs {needed} prompts, but {len(kept)} of the {len(rows)} rows of "
        f"{spec.data.name or spec.data.path} can be used: {too_long} have more than {limit} tokens and "
        f"{empty} are empty.{unreadable} To go on, {', or '.join(fixes)}.",
    )


def select_prompts(rows: Rows, spec: GRPORunSpec, tokenizer: Any) -> Prompts:
    """Measures each prompt as the trainer will render it. Raises RunFailure unless a whole batch is left."""
    require_rows(rows, spec.data)
    for column, fix in needed_columns(spec, rows).items():
        require_column(rows, column, fix)
    return keep_prompts(rows, spec, measure_prompts(rows, spec, tokenizer))


def load_prompts(spec: GRPORunSpec, tokenizer: Any) -> Prompts:
    return select_prompts(load_rows(spec.data, wanted_columns(spec)), spec, tokenizer)
