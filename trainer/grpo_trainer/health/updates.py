"""Follows the gradient norm, and tells a run that updates nothing from one whose groups teach nothing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from grpo_trainer.health.divergence import SCALING_STEPS

_LEAST_ROWS = 3
# A run has one opening, but many later stretches that could each be bad luck.
_P_VALUE_AT_START, _P_VALUE_LATER = 2e-3, 1e-6


@dataclass
class ZeroStretch:
    """Rows whose gradient is exactly 0 though their rewards differ, with no update between them."""

    first_step: int
    last_step: int = 0
    rows: int = 0
    p_value: float = 1.0
    """The chance that the step behind each row's gradient held only groups of equal rewards."""


class Updates:
    """Watches the logged rows for a gradient that stays at 0.

    A row's gradient is that of one step, while its rewards are the mean of all steps since the last row.

    So a gradient of 0 beside rewards that differ is proof only in a log of every step.
    """

    def __init__(self, *, is_float16: bool) -> None:
        self._is_float16 = is_float16
        self._stretch: ZeroStretch | None = None
        self._updates = 0
        self._idle_rows = 0
        """Those with a gradient of 0, but for the present stretch."""

    def add(self, step: int, row: Mapping[str, float], *, is_one_step: bool) -> None:
        """`is_one_step` says that the row's rewards are those of its own step, and of no other."""
        if "grad_norm" not in row:
            return
        if row["grad_norm"] != 0:
            self._updates += 1
            self._idle_rows += self._stretch.rows if self._stretch else 0
            self._stretch = None
            return
        # DeepSpeed logs 0 for a step that a float16 loss scale skips, and holds the warm-up at its start.
        if step <= SCALING_STEPS and (self._is_float16 or row.get("learning_rate") == 0):
            return
        equal_share = row.get("frac_reward_zero_std", math.nan)
        if equal_share >= 1 or row.get("reward_std") == 0:
            self._idle_rows += 1
        elif equal_share < 1 or row.get("reward_std", 0) > 0:
            idle_share = (self._idle_rows + 1) / (self._idle_rows + self._updates + 10)
            is_diluted = equal_share < 1 and not is_one_step
            stretch = self._stretch = self._stretch or ZeroStretch(step)
            stretch.last_step = step
            stretch.rows += 1
            stretch.p_value *= max(idle_share, equal_share) if is_diluted else idle_share

    def standstill(self) -> ZeroStretch | None:
        """The stretch that the run is in, once it is too long to be luck."""
        stretch, limit = self._stretch, _P_VALUE_LATER if self._updates else _P_VALUE_AT_START
        return stretch if stretch and stretch.rows >= _LEAST_ROWS and stretch.p_value <= limit else None
