"""What a maths worker is asked, and what it answers."""

from enum import StrEnum
from typing import NamedTuple


class Question(NamedTuple):
    """Does `reply` end on one of `golds`? `seconds` is the CPU time allowed for it, and for each gold."""

    golds: tuple[str, ...]
    reply: str
    seconds: float


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    NO_ANSWER = "no answer"
    TIMEOUT = "timeout"
    UNDECIDED = "undecided"
    OUTAGE = "outage"


READY = "ready"
