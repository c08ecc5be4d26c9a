"""Measures the examples of an SFTRun as TRL will prepare them."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_api.preflight import Check
from grpo_api.sft import SFTRunSpec
from grpo_trainer.data.examples import ExampleReader
from grpo_trainer.data.rows import BadRows
from grpo_trainer.data.template import count_tokens
from grpo_trainer.preflight.data import NOTABLE_SHARE, Lengths, Workload, check_bad_rows, sample
from grpo_trainer.preflight.template import stop_tokens
from grpo_trainer.preflight.verdicts import error, passed, share, warning

# Examples are long, and tokenising all of them could take hours.
SAMPLE_ROWS = 5000
_PACKED_TOGETHER = 1000  # the batch of `Dataset.map`
_LAST_CHARACTERS = 200


@dataclass(frozen=True)
class Measured:
    """Holds the counts and token lengths of an SFTRun's examples."""

    rows: int
    examples: int
    lengths: list[int]
    """Of a sample of the examples."""
    prompt_lengths: list[int]
    """Of the same examples; 0 for one that has no prompt."""
    ending: str | None
    """How the template ends an answer, if there is one."""
    bad: BadRows


def measure_examples(reader: ExampleReader, tokenizer: Any, end: str) -> Measured:
    """Reads and renders every row, as training does. Tokenises a sample."""
    chosen, count = {0, *sample(range(1, len(reader.rows)), SAMPLE_ROWS - 1)}, 0
    lengths: list[int] = []
    prompt_lengths, ending = [], None
    for example in reader:
        prompt = example.prompt
        whole = example.whole if reader.is_chat else example.whole.removesuffix(end) + end
        count += 1
        if example.index in chosen or not lengths:
            counts = list(count_tokens(tokenizer, [whole, prompt], add_special_tokens=not reader.is_chat))
            lengths.append(counts[0])
            prompt_lengths.append(counts[1] if prompt else 0)
        messages = example.fields.get("completion") or example.fields.get("messages")
        if ending is None and reader.is_chat and messages and messages[-1]["role"] == "assistant":
            ending = whole[-_LAST_CHARACTERS:].rpartition(messages[-1]["content"].strip()[-20:] or "\0")[2]
    return Measured(len(reader.rows), count, lengths, prompt_lengths, ending, reader.bad)


def _best_fit(lengths: Sequence[int], limit: int) -> int:
    room: list[int] = []
    for length in sorted(lengths, reverse=True):
        place = bisect_left(room, length)
        insort(room, (room.pop(place) if place < len(room) else limit) - length)
    return len(room)


def packed_sequences(lengths: Sequence[int], limit: int, strategy: str) -> int:
    """Counts the sequences that TRL's packing makes of examples with these lengths."""
    count = 0
    for start in range(0, len(lengths), _PACKED_TOGETHER):
        batch = lengths[start : start + _PACKED_TOGETHER]
        if strategy == "wrapped":
            count += math.ceil(sum(batch) / limit)
        elif strategy == "bfd_split":
            count += _best_fit([min(limit, n - done) for n in batch for done in range(0, n, limit)], limit)
        else:
            count += _best_fit([min(limit, n) for n in batch], limit)
    return count


def _unanswered(spec: SFTRunSpec, measured: Measured) -> int:
    """Examples whose prompt leaves no room for anything that counts in the loss."""
    arguments, limit = spec.trainer_args, spec.sequences.max_tokens
    if arguments.completion_only_loss is False or arguments.truncation_mode == "keep_end":
        return 0
    return sum(length >= limit for length in measured.prompt_lengths) if _cuts(spec) else 0


def _cuts(spec: SFTRunSpec) -> bool:
    return not spec.sequences.packing or spec.trainer_args.packing_strategy in (None, "bfd")


def workload(spec: SFTRunSpec, measured: Measured) -> Workload:
    limit, lengths = spec.sequences.max_tokens, measured.lengths
    scale = measured.examples / len(lengths)
    if spec.sequences.packing:
        items = packed_sequences(lengths, limit, spec.trainer_args.packing_strategy or "bfd")
    else:
        items = len(lengths) - _unanswered(spec, measured)
    longest = min(limit, sum(lengths) if spec.sequences.packing else max(lengths))
    is_exact = scale == 1 or (items == len(lengths) and not spec.sequences.packing)
    return Workload(round(items * scale), longest, round(sum(lengths) * scale), is_exact)


def check_examples(spec: SFTRunSpec, measured: Measured) -> list[Check]:
    limit, lengths, size = spec.sequences.max_tokens, Lengths(measured.lengths), len(measured.lengths)
    cut = sum(length > limit for length in measured.lengths) if _cuts(spec) else 0
    lost, empty = _unanswered(spec, measured), measured.rows - measured.examples - measured.bad.count
    found = check_bad_rows(measured.bad, measured.rows)
    which = "examples" if size == measured.examples else "sampled examples"
    summary = f"{share(cut, size)} {which} are cut at {limit:,} tokens ({lengths})."
    fix = f"To keep 99% whole, set spec.sequences.maxTokens to {lengths.percentile(99)}."
    if lost == size:
        message = f"None of {size:,} {which} has any of its answer within {limit:,} tokens. {fix}"
        found.append(error("data", "EmptyDataset", message))
    elif cut > NOTABLE_SHARE * size:
        wholly = f" {lost:,} lose their whole answer." if lost else ""
        found.append(warning("data", "ExamplesCut", f"{summary}{wholly} {fix}"))
    if empty > NOTABLE_SHARE * measured.rows:
        message = f"{share(empty, measured.rows)} rows are empty. Check the columns of spec.dataset."
        found.append(warning("data", "EmptyRows", message))
    return found or [passed("data", f"{share(measured.examples, measured.rows)} rows are used. {summary}")]


def check_ending(spec: SFTRunSpec, measured: Measured | None, tokenizer: Any, folder: Path) -> list[Check]:
    """Checks that the chat template ends an answer with a token that stops generation."""
    chosen = spec.trainer_args.eos_token
    if chosen is not None and chosen not in tokenizer.get_vocab():
        message = f"spec.trainerArgs.eos_token: the tokenizer has no token {chosen!r}. Name one that it has."
        return [error("template", "InvalidSpec", message)]
    if measured is None or measured.ending is None:
        return []
    stops = stop_tokens(chosen or tokenizer.eos_token, tokenizer, folder)
    if any(stop in measured.ending for stop in stops):
        return [passed("template", "The chat template ends an answer with a token that stops generation.")]
    message = (
        f"The chat template ends an answer with {measured.ending[-40:]!r}, but generation stops at "
        f"{' or '.join(stops) or 'no token'}, so the model will not learn to stop. Set "
        "spec.trainerArgs.eos_token to the template's end token."
    )
    return [warning("template", "NoStopToken", message)]
