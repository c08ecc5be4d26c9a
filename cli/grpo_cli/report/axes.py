"""Scales with round ticks, and numbers as a reader wants them."""

import math
from dataclasses import dataclass


def short(value: float) -> str:
    if not math.isfinite(value):
        return "none"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


@dataclass(frozen=True)
class Axis:
    """On a logarithmic axis, all of these are exponents."""

    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _stride(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if span / (power * factor) <= 5.001)


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    return Axis(0, last, {step: f"{step:,}" for step in range(0, last + 1, max(1, round(_stride(last))))})


def value_axis(low: float, high: float, *, is_log: bool = False, is_share: bool = False) -> Axis:
    if is_share and low >= 0 and high <= 1:
        return Axis(0, 1, {quarter / 4: f"{quarter / 4:.0%}" for quarter in range(5)})
    # A range too narrow for its labels to differ is drawn as the flat line that it is.
    if high - low <= max(abs(high) / 1000, 1e-30):
        margin = abs(high) / 2 if abs(high) > 1e-30 else 1
        low, high = (0 if low == 0 else low - margin), high + margin
    stride = max(_stride(high - low), 1) if is_log else _stride(high - low)
    ticks = [stride * n for n in range(math.floor(low / stride + 1e-6), math.ceil(high / stride - 1e-6) + 1)]

    def label(tick: float) -> str:
        if is_log:
            return short(10.0**tick) if abs(tick) < 4 else f"1e{tick:.0f}"
        return f"{tick:g}" if stride < abs(tick) / 100 and abs(tick) < 1e6 else short(tick)

    return Axis(ticks[0], ticks[-1], {tick: label(tick) for tick in ticks})
