"""Turns rows into chat prompts, and leaves out those that cannot be trained on."""

import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jinja2

from grpo_api.errors import InputError
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Dataset
from grpo_trainer.data.rows import Rows, is_empty, require_column, require_rows
from grpo_trainer.failures import NoChatTemplate, RunFailure
from grpo_trainer.rewards.countdown import COLUMNS
from grpo_trainer.rewards.grader import required_columns

Messages = list[dict[str, str]]
# The tokenizer holds about a hundred bytes for each token of a batch.
_CHARACTERS_AT_ONCE = 2**20


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in value
    )


def _parsed_chat(text: str) -> Any:
    """A CSV cell can hold messages only as JSON text."""
    try:
        value = json.loads(text) if text.startswith("[{") else None
    except ValueError:
        return text
    return value if _is_chat(value) else text


def to_messages(value: Any, system_prompt: str | None) -> Messages | None:
    """None for an empty prompt. Raises TypeError for a value that is no prompt."""
    value = _parsed_chat(value) if isinstance(value, str) else value
    if is_empty(value):
        return None
    if isinstance(value, str | int | float):
        messages = [{"role": "user", "content": str(value)}]
    elif _is_chat(value):
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in value]
    else:
        raise TypeError("it must be text, or a list of messages that each have a role and a text content")
    if messages[-1]["role"] == "assistant":
        raise TypeError("it ends with the assistant's answer; remove that message, as the model writes it")
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


@dataclass(frozen=True)
class Prompts:
    """The rows that training uses, by their position in `rows`."""

    rows: Rows
    dataset: Dataset
    kept: Sequence[int]
    too_long: int
    empty: int

    def messages(self, index: int) -> Messages:
        return to_messages(self.rows[index].get(self.dataset.prompt_column), self.dataset.system_prompt) or []


def reads_prompts(spec: GRPORunSpec, rows: Rows) -> bool:
    """Some workflows can write their own prompts, so for them the usual column may be missing."""
    writes_own = spec.workflow is not None and spec.workflow.name in ("solver_judge", "custom")
    return not writes_own or spec.data.prompt_column in rows.columns or spec.data.prompt_column != "prompt"


def needed_columns(spec: GRPORunSpec, rows: Rows) -> dict[str, str]:
    """Each with the `fix` for `require_column`."""
    fixes = {spec.data.prompt_column: "Set spec.dataset.promptColumn"} if reads_prompts(spec, rows) else {}
    if spec.workflow and spec.workflow.name == "solver_judge":
        fixes |= dict.fromkeys(COLUMNS, "solver_judge reads it. Give that name")
    for column, label in required_columns(spec.rewards).items():
        fixes.setdefault(column, f"The reward {label} reads it. Add it, or set that reward's column")
    return fixes


def _chats(rows: Rows, dataset: Dataset) -> Iterator[tuple[int, Messages]]:
    for index, value in enumerate(rows.column(dataset.prompt_column)):
        try:
            messages = to_messages(value, dataset.system_prompt)
        except TypeError as error:
            raise InputError(
                f"{rows.place(index)}: {dataset.prompt_column!r} is no prompt: {error}."
            ) from None
        if messages:
            yield index, messages


def render(tokenizer: Any, chats: Sequence[Any], **template_args: Any) -> list[str]:
    if not tokenizer.chat_template:
        raise NoChatTemplate
    try:
        return list(tokenizer.apply_chat_template(chats, tokenize=False, **template_args))
    except (jinja2.TemplateError, TypeError) as error:
        raise RunFailure(
            "InvalidSpec",
            f"The chat template fails on the prompts: {error}. Check spec.model.chatTemplate and "
            "spec.dataset.systemPrompt.",
        ) from None


def _count(tokenizer: Any, texts: list[str], special: bool) -> list[int]:
    def ordinary(some: list[str]) -> list[int]:
        return list(map(len, tokenizer(some, add_special_tokens=special, verbose=False)["input_ids"]))

    # The ordinary call also turns off the backend's padding and truncation. The backend alone is faster, as
    # it can leave out offsets, but a tokenizer's class may do more than call it.
    first = ordinary(texts[:1])
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        counts = list(map(len, backend.encode_batch_fast(texts, add_special_tokens=special)))
        if counts[:1] == first:
            return counts
    return ordinary(texts)


def count_tokens(tokenizer: Any, texts: Iterable[str], *, add_special_tokens: bool = False) -> Iterator[int]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if (characters := characters + len(text)) >= _CHARACTERS_AT_ONCE:
            yield from _count(tokenizer, batch, add_special_tokens)
            batch, characters = [], 0
    if batch:
        yield from _count(tokenizer, batch, add_special_tokens)


def measure_prompts(rows: Rows, spec: GRPORunSpec, tokenizer: Any) -> Sequence[int]:
    """The tokens of each row's prompt, as the trainer will render it. An empty prompt has 0, and one that
    a workflow will write 1."""
    if not reads_prompts(spec, rows):
        return array("I", [1]) * len(rows)
    lengths, chats = array("I", [0]) * len(rows), _chats(rows, spec.data)
    template_args = {"add_generation_prompt": True, **(spec.model.chat_template_args or {})}
    while chunk := dict(islice(chats, 1024)):
        texts = render(tokenizer, list(chunk.values()), **template_args)
        for index, length in zip(chunk, count_tokens(tokenizer, texts), strict=True):
            lengths[index] = length
    return lengths


def keep_prompts(rows: Rows, spec: GRPORunSpec, lengths: Sequence[int]) -> Prompts:
    """Raises RunFailure unless a whole batch is left."""
    source, limit = spec.data.name or spec.data.path, spec.max_prompt_tokens
    kept = array("Q", (index for index, length in enumerate(lengths) if 0 < length <= limit))
    empty = lengths.count(0)
    too_long = len(rows) - len(kept) - empty

    needed = spec.batch_size // spec.algorithm.generations
    if len(kept) < needed:
        shortest = min(filter(None, lengths), default=None)
        fixes = [f"raise spec.dataset.maxPromptTokens (the shortest prompt has {shortest})"] * bool(too_long)
        fixes += ["add rows", "make the batch smaller"] if kept else ["check spec.dataset.promptColumn"]
        raise RunFailure(
            "TooFewPrompts" if kept else "EmptyDataset",
            f"A step needs {needed} prompts, but {len(kept)} of the {len(rows)} rows of {source} can be "
            f"used: {too_long} have more than {limit} tokens and {empty} are empty. "
            f"To go on, {', or '.join(fixes)}.",
        )
    return Prompts(rows, spec.data, kept, too_long, empty)


def select_prompts(rows: Rows, spec: GRPORunSpec, tokenizer: Any) -> Prompts:
    """Measures each prompt as the trainer will render it. Raises RunFailure unless a whole batch is left."""
    require_rows(rows, spec.data)
    for column, fix in needed_columns(spec, rows).items():
        require_column(rows, column, fix)
    return keep_prompts(rows, spec, measure_prompts(rows, spec, tokenizer))
