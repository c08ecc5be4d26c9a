"""What a maths worker is asked, and what it answers."""

from enum import StrEnum
from typing import NamedTuple


class Question(NamedTuple):
    """Does `reply` end on the answer in `gold`? `seconds` is the CPU time allowed for each of the two."""

    gold: str
    reply: str
    seconds: float


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no answer"
    UNREADABLE_GOLD = "unreadable gold"
    TIMEOUT = "timeout"
    UNDECIDED = "undecided"
    OUTAGE = "outage"


READY = "ready"
GOLD_READ = "gold read"
"""Sent before the verdict, so that the pool knows whom to blame if the worker dies."""
