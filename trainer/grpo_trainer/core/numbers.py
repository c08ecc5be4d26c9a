"""Checks of the numbers that metrics hold."""

import math


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
