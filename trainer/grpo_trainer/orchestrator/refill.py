"""Dynamic sampling: a group that teaches nothing is a gap, for a further round to fill."""

from collections.abc import Sequence
from statistics import fmean


class Refill:
    """It keeps the gaps of one batch. A gap is filled from its own source, so that the shares hold."""

    def __init__(self, sources: Sequence[int], is_useless: Sequence[bool]) -> None:
        """Takes the source of each group of the batch, and a verdict on each."""
        self.rounds, self._verdicts = 0, list(is_useless)
        self._gaps = {group: sources[group] for group, is_gap in enumerate(is_useless) if is_gap}

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps)

    def fill(self, sources: Sequence[int], is_useless: Sequence[bool]) -> dict[int, int]:
        """Takes the same of a further round. Returns the gap that each of its groups fills, if any."""
        self.rounds += 1
        self._verdicts += is_useless
        moves = {}
        for group, source in enumerate(sources):
            gap = next((gap for gap, wanted in self._gaps.items() if wanted == source), None)
            if gap is not None and not is_useless[group]:
                moves[group] = gap
                del self._gaps[gap]
        return moves

    @property
    def metrics(self) -> dict[str, float]:
        return {"sampling/extra_rounds": self.rounds, "sampling/equal_groups": fmean(self._verdicts)}
