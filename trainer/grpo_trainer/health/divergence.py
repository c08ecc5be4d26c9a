"""Follows loss, gradient norm and KL, and tells a run that has blown up from one that had an odd step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

BROKEN_WEIGHTS = "nonfinite_weights"
"""Not TRL's. A trainer that has looked at the weights logs it, and above 0 it needs no second row."""

_BROKEN_ROWS = 3
_WILD_ROWS = 5
_WILD_ROWS_FLOAT16 = 8
# A float16 loss scale starts at 2**16 and halves at each overflow, whose step is skipped.
_SCALING_STEPS = 24
_USUAL_ROWS = 20
_FACTOR = 100
_FLOORS = {"kl": 10.0, "grad_norm": 100.0, "loss": 1000.0}


@dataclass
class BadStretch:
    """Rows with no sound update between them. Broken rows have a loss or KL that is not finite."""

    first_step: int
    is_at_start: bool
    last_step: int = 0
    evidence: str = ""
    rows: int = 0
    broken_rows: int = 0
    exploded_rows: int = 0
    later_batches: int = 0
    is_proved: bool = False


class Stability:
    def __init__(self, *, is_float16: bool) -> None:
        self._wild_rows = _WILD_ROWS_FLOAT16 if is_float16 else _WILD_ROWS
        self._first_sizes: dict[str, list[float]] = {"grad_norm": [], "loss": []}
        self._limits = {"kl": _FLOORS["kl"]}
        self._sound_rows = 0
        self._logs_rewards = False
        self.stretch: BadStretch | None = None

    def add(self, step: int, row: Mapping[str, float]) -> None:
        values = {name: row[name] for name in _FLOORS if name in row}
        self._logs_rewards |= "reward" in row
        # With nothing to learn from the gradient is 0, and a KL over no tokens may be 0/0.
        is_idle = values.get("grad_norm") == 0 or (
            "grad_norm" not in values and row.get("completions/clipped_ratio") == 1
        )
        broken = [
            name
            for name, value in values.items()
            if not math.isfinite(value) and not (name == "kl" and is_idle)
        ]
        exploded = [
            name for name, limit in self._limits.items() if limit < abs(values.get(name, 0)) < math.inf
        ]
        if is_proved := row.get(BROKEN_WEIGHTS, 0) > 0:
            broken.append("a weight")
        if not (broken or exploded):
            if values and not is_idle:
                self._note_sound(values)
            return
        if self.stretch is None:
            self.stretch = BadStretch(step, is_at_start=self._sound_rows < _SCALING_STEPS)
        elif "reward" in row or not self._logs_rewards:
            self.stretch.later_batches += 1
        stretch = self.stretch
        stretch.last_step = step
        stretch.rows += 1
        stretch.is_proved |= is_proved
        stretch.broken_rows += any(name != "grad_norm" for name in broken)
        stretch.exploded_rows += bool(exploded)
        stretch.evidence = ", ".join(
            [f"{name} is not finite" for name in broken]
            + [f"{name} is {values[name]:.3g} (limit {self._limits[name]:.3g})" for name in exploded]
        )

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
        if stretch.rows < self._wild_rows or not stretch.later_batches:
            return None
        may_be_scaling = stretch.is_at_start and stretch.exploded_rows < _WILD_ROWS
        return None if may_be_scaling and stretch.last_step - stretch.first_step < _SCALING_STEPS else stretch
