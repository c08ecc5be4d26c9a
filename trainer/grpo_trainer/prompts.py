"""Turns rows into chat prompts, and leaves out those that cannot be trained on."""

import json
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jinja2

from grpo_api.errors import InputError
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Dataset
from grpo_trainer.failures import RunFailure
from grpo_trainer.rewards.grader import required_columns
from grpo_trainer.rows import Rows, require_column

Messages = list[dict[str, str]]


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
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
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
        return to_messages(self.rows[index][self.dataset.prompt_column], self.dataset.system_prompt) or []


def _check_columns(rows: Rows, spec: GRPORunSpec) -> None:
    require_column(rows, spec.dataset.prompt_column, "Set spec.dataset.promptColumn")
    for column, label in required_columns(spec.rewards).items():
        require_column(rows, column, f"The reward {label} reads it. Add it, or set that reward's column")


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


def _lengths(tokenizer: Any, chats: list[Messages], template_args: Mapping[str, Any]) -> list[int]:
    if not tokenizer.chat_template:
        raise RunFailure(
            "InvalidSpec", "The model has no chat template. Give one in spec.model.chatTemplate."
        )
    try:
        encoded = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, **template_args
        )
    except jinja2.TemplateError as error:
        raise RunFailure(
            "InvalidSpec",
            f"The chat template fails on the prompts: {error}. Check spec.model.chatTemplate and "
            "spec.dataset.systemPrompt.",
        ) from None
    return [len(ids) for ids in encoded["input_ids"]]


def select_prompts(rows: Rows, spec: GRPORunSpec, tokenizer: Any) -> Prompts:
    """Measures each prompt as the trainer will render it. Raises RunFailure unless a whole batch is left."""
    source, limit = spec.dataset.name or spec.dataset.path, spec.dataset.max_prompt_tokens
    if not len(rows):
        raise RunFailure("EmptyDataset", f"The data set {source} has no rows. Check spec.dataset.")
    _check_columns(rows, spec)
    kept, too_long, shortest = array("Q"), 0, None
    chats = _chats(rows, spec.dataset)
    while chunk := dict(islice(chats, 1024)):
        lengths = _lengths(tokenizer, list(chunk.values()), spec.trainer_args.chat_template_kwargs or {})
        kept.extend(index for index, length in zip(chunk, lengths, strict=True) if 0 < length <= limit)
        too_long += sum(length > limit for length in lengths)
        shortest = min([*lengths, *filter(None, [shortest])])
    prompts = Prompts(rows, spec.dataset, kept, too_long, len(rows) - len(kept) - too_long)

    needed = spec.batch_size // spec.algorithm.generations
    if len(kept) < needed:
        fixes = [f"raise spec.dataset.maxPromptTokens (the shortest prompt has {shortest})"] * bool(too_long)
        fixes += ["add rows", "make the batch smaller"] if kept else ["check spec.dataset.promptColumn"]
        raise RunFailure(
            "TooFewPrompts" if kept else "EmptyDataset",
            f"A step needs {needed} prompts, but {len(kept)} of the {len(rows)} rows of {source} can be "
            f"used: {too_long} have more than {limit} tokens and {prompts.empty} are empty. "
            f"To go on, {', or '.join(fixes)}.",
        )
    return prompts
