"""Reads a file of completions into samples, for `grpo score`."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_api.errors import InputError
from grpo_api.rewards import Reward
from grpo_trainer.data.jsonl import read_jsonl
from grpo_trainer.rewards.samples import Sample

_PROMPT_COLUMNS = ("prompt", "problem", "question")


@dataclass(frozen=True)
class Row:
    line: int
    id: Any
    sample: Sample


def read_rows(
    path: Path, rewards: Sequence[Reward], *, think_opened: bool, tokenizer: str | None
) -> list[Row]:
    """Rows in order. One without an `id` gets its line number."""
    counts_tokens = any(reward.name == "soft_overlong_punishment" for reward in rewards)
    groups: dict[bytes, int] = {}
    rows = []
    for line, fields in read_jsonl(path):
        where = f"{path}, line {line}"
        completion = _completion(fields, where)
        ids = fields.get("completion_ids")
        if ids is None and tokenizer:
            ids = _encoder(tokenizer)(completion)
        if not isinstance(ids, list) and (counts_tokens or ids is not None):
            raise InputError(
                f"{where}: completion_ids must be a list of token ids. Add it, or give --tokenizer."
            )
        columns = {
            name: value for name, value in fields.items() if name not in ("completion", "completion_ids")
        }
        prompt = next((fields[name] for name in _PROMPT_COLUMNS if fields.get(name)), None)
        # Rows with neither a group nor a prompt are one group, as one call is in open-r1.
        key = hashlib.sha256(json.dumps(fields.get("group", prompt), sort_keys=True).encode()).digest()
        sample = Sample(
            _messages(prompt),
            completion,
            ids or (),
            columns,
            groups.setdefault(key, len(groups)),
            think_opened,
        )
        rows.append(Row(line, fields.get("id", line), sample))
    if not rows:
        raise InputError(f'{path}: there are no rows. Write {{"id": 1, "completion": "..."}} on each line.')
    return rows


def _completion(fields: Mapping[str, Any], where: str) -> str:
    if "completion" not in fields:
        raise InputError(
            f"{where}: there is no `completion`, only {', '.join(map(repr, fields)) or 'an empty object'}. "
            "Put the model's text under that key."
        )
    completion = fields["completion"]
    messages = completion if isinstance(completion, list) else [completion]
    if messages and all(isinstance(message, dict) for message in messages):
        completion = messages[-1].get("content")
    if isinstance(completion, bool) or not isinstance(completion, str | int | float):
        raise InputError(
            f"{where}: `completion` is {json.dumps(fields['completion']):.60}. "
            "Give one text, or chat messages of which the last has the text as `content`."
        )
    return str(completion)


def _messages(prompt: Any) -> Sequence[Mapping[str, str]]:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return prompt
    return [] if prompt is None else [{"role": "user", "content": str(prompt)}]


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
