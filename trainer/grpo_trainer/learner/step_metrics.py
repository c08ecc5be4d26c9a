"""Gathers a step's metrics from its micro-batches on all ranks."""

from collections import defaultdict
from collections.abc import Collection
from statistics import fmean

import torch

from grpo_trainer.runtime.ranks import Ranks

_EXTREMES = {"clip_ratio/low_min": min, "clip_ratio/high_max": max}


class StepMetrics:
    """Values stay on their device until the step ends, so that no pass waits for them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._micro_batch = ranks, 0
        self._noted: list[tuple[int, str]] = []
        self._values: list[torch.Tensor] = []

    def note(self, name: str, total: torch.Tensor, count: torch.Tensor | float = 1) -> None:
        """A mean is the sum of its totals over the sum of its counts."""
        self._noted.append((self._micro_batch, name))
        self._values.append(
            torch.stack([total.detach().float(), torch.as_tensor(count).to(total.device).float()])
        )

    def end_micro_batch(self) -> None:
        self._micro_batch += 1

    def take(self, *, by_micro_batch: bool, always_pooled: Collection[str] = ()) -> dict[str, float]:
        """Every rank calls this. A mean is over the step or, as in TRL, over the micro-batches' means."""
        values = torch.stack(self._values).tolist() if self._values else []
        own = list(zip(self._noted, values, strict=True))
        self._micro_batch, self._noted, self._values = 0, [], []
        pools: defaultdict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
        for (micro_batch, name), (total, count) in self._ranks.gather(own):
            is_apart = by_micro_batch and name not in always_pooled
            pools[name, micro_batch if is_apart else 0].append((total, count))
        by_name = defaultdict(list)
        for (name, _), pairs in pools.items():
            totals, counts = zip(*pairs, strict=True)
            by_name[name].append(
                _EXTREMES[name](totals) if name in _EXTREMES else sum(totals) / max(sum(counts), 1)
            )
        return {name: fmean(each) for name, each in by_name.items()}
