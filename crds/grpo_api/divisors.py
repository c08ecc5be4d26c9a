"""Finds the values that a message can suggest, where one number must divide another."""

import math
from collections.abc import Iterable


def divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def nearest(values: Iterable[int], to: int) -> str:
    """Names the three that are nearest, as in `2 or 4 or 8`."""
    return " or ".join(map(str, sorted(sorted(values, key=lambda value: abs(value - to))[:3])))
