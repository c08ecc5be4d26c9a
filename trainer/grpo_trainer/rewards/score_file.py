"""Reads a file of completions into samples, for `grpo score`."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_api.errors import InputError
from grpo_api.rewards import Reward
from grpo_trainer.data import cells
from grpo_trainer.data.files import TABLES, format_of, open_rows
from grpo_trainer.data.markers import TAG, THINK
from grpo_trainer.data.messages import completion_text
from grpo_trainer.data.prompts import Prompt, read_prompt
from grpo_trainer.data.reward_columns import required_columns
from grpo_trainer.data.template import ReplyStart, prefill_of
from grpo_trainer.rewards.samples import Sample

_PROMPT_COLUMNS = ("prompt", "problem", "question")
_OWN_COLUMNS = ("completion", "completion_ids")


@dataclass(frozen=True)
class Row:
    line: int
    id: Any
    sample: Sample


def read_rows(
    path: Path, rewards: Sequence[Reward], *, think_opened: bool, tokenizer: str | None
) -> list[Row]:
    """Reads the file's rows, in order. One without an `id` gets its line number."""
    counts_tokens = any(reward.name == "soft_overlong_punishment" for reward in rewards)
    groups: dict[bytes, int] = {}
    rows = []
    wanted = ["completion", *required_columns(rewards)]
    with open_rows(path, wanted) as numbered:
        records = [(line, cells.Row(fields)) for line, fields in numbered.rows]
    nested = [name for name in wanted if "." in name and any(name in fields for _, fields in records)]
    for line, fields in records:
        where = f"{path}, {numbered.unit} {line}"
        completion = _completion(fields, where, is_table=format_of(path) in TABLES)
        ids = cells.unpacked(fields.get("completion_ids"))
        if ids is None and tokenizer:
            ids = _encoder(tokenizer)(completion)
        if not isinstance(ids, list) and (counts_tokens or ids is not None):
            raise InputError(
                f"{where}: completion_ids must be a list of token ids. Add it, or give --tokenizer."
            )
        columns = {name: value for name, value in fields.items() if name.casefold() not in _OWN_COLUMNS}
        column = next((name for name in _PROMPT_COLUMNS if fields.get(name)), "")
        prompt = _prompt(fields, column)
        # Rows with neither a group nor a prompt are one group, as one call is in open-r1.
        group = fields.get(column) if fields.get("group") is None else fields["group"]
        key = hashlib.sha256(json.dumps(group, sort_keys=True, default=str).encode()).digest()
        start = _reply_start(prompt)
        sample = Sample(
            prompt.messages,
            start.unclosed + completion,
            ids or (),
            cells.Row(columns, nested),
            groups.setdefault(key, len(groups)),
            think_opened or start.opens_thinking,
            prompt.text,
            where,
        )
        name = fields.get("id")
        rows.append(Row(line, line if name is None else name, sample))
    if not rows:
        raise InputError(f'{path}: there are no rows. Write {{"id": 1, "completion": "..."}} on each line.')
    return rows


def _completion(fields: cells.Row, where: str, *, is_table: bool) -> str:
    if "completion" not in fields:
        raise InputError(
            f"{where}: there is no `completion`, only {', '.join(map(repr, fields)) or 'an empty object'}. "
            "Put the model's text under that key."
        )
    if is_table and fields["completion"] is None:
        return ""
    try:
        return completion_text(fields["completion"])
    except cells.BadCell as error:
        raise InputError(f"{where}: {error}.") from None


def _reply_start(prompt: Prompt) -> ReplyStart:
    """There is no template here, so a text counts as rendered if it starts with a tag and ends in <think>."""
    if prompt.text and TAG.match(prompt.text) and prompt.text.rstrip().endswith(THINK):
        return ReplyStart(THINK)
    return ReplyStart(prefill_of(prompt.messages) or "")


def _prompt(fields: cells.Row, column: str) -> Prompt:
    """The completion is made already, so it is graded even if training would drop its row."""
    try:
        return read_prompt(fields, column, None)
    except cells.BadCell:
        value = fields[column]
        is_chat = isinstance(value, list) and all(isinstance(message, dict) for message in value)
        return (
            Prompt(value) if is_chat else Prompt([{"role": "user", "content": str(value)}], text=str(value))
        )


@functools.cache
def _encoder(model: str) -> Callable[[str], list[int]]:
    try:
        from tokenizers import Tokenizer

        local = Path(model) / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(local)) if local.is_file() else Tokenizer.from_pretrained(model)
    # The library raises plain Exception.
    except Exception as error:
        raise InputError(
            f"--tokenizer {model}: cannot be loaded ({str(error).splitlines()[0]}). "
            "Give a Hub model or a folder with tokenizer.json, and install the `trainer` extra."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)
