"""What the data's lengths mean for a run."""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts, needed_columns
from grpo_trainer.data.rows import Rows, require_column
from grpo_trainer.preflight.verdicts import noting, passed, share, warning

NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Workload:
    """What training gets from the data."""

    items: int
    """Prompts, or the sequences of an SFTRun."""
    longest: int
    """Tokens of the longest sequence, with its completion."""
    stored_tokens: int = 0
    """Those that the trainer keeps on the volume."""
    is_exact: bool = True


class Lengths:
    """A histogram, so that its size does not grow with the data."""

    def __init__(self, lengths: Iterable[int]) -> None:
        counts = Counter(filter(None, lengths))
        self._values = sorted(counts)
        self._ranks = list(accumulate(counts[value] for value in self._values))

    def percentile(self, percent: int) -> int:
        return self._values[bisect_left(self._ranks, self._ranks[-1] * percent / 100)]

    def longest_within(self, limit: int) -> int:
        return self._values[bisect_left(self._values, limit + 1) - 1]

    def __str__(self) -> str:
        median, high, higher, longest = map(self.percentile, (50, 90, 99, 100))
        return f"median {median:,}, 90% within {high:,}, 99% within {higher:,}, longest {longest:,}"


def sample(positions: Sequence[int], size: int) -> list[int]:
    """The same each time, and in no order, so that its start is a sample too."""
    return random.Random(0).sample(positions, min(size, len(positions)))


def check_columns(rows: Rows, spec: GRPORunSpec) -> list[Check]:
    found: list[Check] = []
    for column, fix in needed_columns(spec, rows).items():
        with noting("data", found):
            require_column(rows, column, fix)
    return found


def check_prompts(prompts: Prompts, lengths: Lengths) -> list[Check]:
    rows, dataset, found = len(prompts.rows), prompts.dataset, []
    if prompts.too_long > NOTABLE_SHARE * rows:
        message = (
            f"{share(prompts.too_long, rows)} prompts have more than {dataset.max_prompt_tokens:,} tokens, "
            f"and are dropped ({lengths}). To keep 99%, set spec.dataset.maxPromptTokens to "
            f"{lengths.percentile(99)}."
        )
        found.append(warning("data", "PromptsDropped", message))
    if prompts.empty > NOTABLE_SHARE * rows:
        message = f"{share(prompts.empty, rows)} rows have nothing in {dataset.prompt_column!r}"
        found.append(warning("data", "EmptyRows", f"{message}. Check spec.dataset.promptColumn."))
    summary = (
        f"{share(len(prompts.kept), rows)} prompts are used; {prompts.too_long:,} are too long and "
        f"{prompts.empty:,} empty. Tokens with the template: {lengths}."
    )
    return found or [passed("data", summary)]
