"""Follows loss, gradient norm and KL, and tells a run that has blown up from one that had an odd step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

BROKEN_WEIGHTS = "nonfinite_weights"
"""Not TRL's: a trainer that has looked at the weights logs it. One row above 0 proves divergence."""

_BROKEN_ROWS = 3
_WILD_ROWS = 5
_WILD_ROWS_FLOAT16 = 8
# A float16 loss scale starts at 2**16 and halves at each overflow, whose step is skipped.
SCALING_STEPS = 24
_USUAL_ROWS = 20
_FACTOR = 100
_FLOORS = {"kl": 10.0, "grad_norm": 100.0, "loss": 1000.0}
# A mean over tokens is below about 30, and with advantages that are not scaled, below the rewards' size.
_HUGE_LOSS = 100.0
_HUGE_LOSS_IN_REWARDS = 10
_HUGE_ROWS = 3


@dataclass
class BadStretch:
    """Rows with no sound update between them. Broken rows have a loss that is not finite.

    Exploded rows are far above the run's usual size, and huge ones above any sound run's.
    """

    first_step: int
    is_at_start: bool
    last_step: int = 0
    evidence: str = ""
    rows: int = 0
    broken_rows: int = 0
    exploded_rows: int = 0
    huge_rows: int = 0
    later_batches: int = 0
    is_proved: bool = False


class Stability:
    """Watches the logged rows for divergence."""

    def __init__(self, *, is_float16: bool, is_mean_loss: bool, loss_grows_with: Sequence[str]) -> None:
        """`is_mean_loss` says that the loss is a mean over tokens. No other has a size that is known.

        `loss_grows_with` names the metrics that show the size of advantages which may not be scaled.
        """
        self._is_mean_loss, self._loss_grows_with = is_mean_loss, loss_grows_with
        self._reward_size = 0.0
        self._wild_rows = _WILD_ROWS_FLOAT16 if is_float16 else _WILD_ROWS
        self._first_sizes: dict[str, list[float]] = {"grad_norm": [], "loss": []}
        self._limits = {"kl": _FLOORS["kl"]}
        self._sound_rows = 0
        self._logs_rewards = False
        self.stretch: BadStretch | None = None

    def add(self, step: int, row: Mapping[str, float]) -> None:
        values = {name: row[name] for name in _FLOORS if name in row}
        self._logs_rewards |= "reward" in row
        if sizes := [abs(row[key]) for key in self._loss_grows_with if math.isfinite(row.get(key, math.nan))]:
            self._reward_size = max(sizes)
        is_idle = values.get("grad_norm") == 0 or (
            "grad_norm" not in values and row.get("completions/clipped_ratio") == 1
        )
        broken = [name for name, value in values.items() if not math.isfinite(value)]
        # A KL over no tokens is 0/0, so it counts only where Transformers may have logged a NaN loss as 0.
        may_hide_loss = "grad_norm" in broken and not values.get("loss")
        if "kl" in broken and not may_hide_loss:
            broken.remove("kl")
        excess = self._excess(values)
        is_huge = excess >= 1
        exploded = [
            name for name, limit in self._limits.items() if limit < abs(values.get(name, 0)) < math.inf
        ]
        if is_proved := row.get(BROKEN_WEIGHTS, 0) > 0:
            broken.append("a weight")
        if not (broken or exploded or is_huge):
            # A loss that swings between tens and hundreds has not recovered when it is at tens.
            is_still_high = excess >= 0.1 and self.stretch is not None and self.stretch.huge_rows > 0
            if values.keys() - {"kl"} and not (is_idle or is_still_high):
                self._note_sound(values)
            return
        if self.stretch is None:
            self.stretch = BadStretch(step, is_at_start=self._sound_rows < SCALING_STEPS)
        elif "reward" in row or not self._logs_rewards:
            self.stretch.later_batches += 1
        stretch = self.stretch
        stretch.last_step = step
        stretch.rows += 1
        stretch.is_proved |= is_proved
        if any(name != "grad_norm" for name in broken):
            stretch.broken_rows += 1
        if exploded:
            stretch.exploded_rows += 1
        if is_huge:
            stretch.huge_rows += 1
        huge = [name for name in ("loss", "grad_norm") if is_huge and name in values and name not in broken]
        stretch.evidence = ", ".join(
            [f"{name} is not finite" for name in broken]
            + [f"{name} is {values[name]:.4g}" for name in huge]
            + [
                f"{name} is {values[name]:.3g} (limit {self._limits[name]:.3g})"
                for name in exploded
                if name not in huge
            ]
        )

    def _excess(self, values: Mapping[str, float]) -> float:
        """At 1 or more, the loss is too large for a sound run, as was any gradient norm when that began."""
        loss = abs(values.get("loss", 0))
        if not (self._is_mean_loss and math.isfinite(loss)):
            return 0
        excess = loss / max(_HUGE_LOSS, _HUGE_LOSS_IN_REWARDS * self._reward_size)
        if self.stretch and self.stretch.huge_rows:
            return excess  # weights that have blown up saturate the softmax, and the gradient vanishes
        gradient = values.get("grad_norm", math.nan)
        return min(excess, gradient / _FLOORS["grad_norm"]) if math.isfinite(gradient) else excess

    def _note_sound(self, values: Mapping[str, float]) -> None:
        self.stretch = None
        self._sound_rows += 1
        # The usual size comes from the start of the run: a moving one would follow a slow explosion.
        for name, sizes in self._first_sizes.items():
            if name in values and len(sizes) < _USUAL_ROWS:
                sizes.append(abs(values[name]))
                self._limits[name] = max(_FLOORS[name], _FACTOR * median(sizes))

    def divergence(self) -> BadStretch | None:
        """The bad stretch that the run is in, once it is too long to be an accident."""
        stretch = self.stretch
        if stretch is None or stretch.is_proved or stretch.broken_rows >= _BROKEN_ROWS:
            return stretch
        # Steps that reuse one odd batch are all odd, so a second batch has to agree.
        if not stretch.later_batches:
            return None
        if stretch.huge_rows >= _HUGE_ROWS:
            return stretch
        if stretch.rows < self._wild_rows:
            return None
        may_be_scaling = stretch.is_at_start and stretch.exploded_rows < _WILD_ROWS
        return None if may_be_scaling and stretch.last_step - stretch.first_step < SCALING_STEPS else stretch
