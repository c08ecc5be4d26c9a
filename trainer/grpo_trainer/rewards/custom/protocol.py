"""What the trainer and the process of users' functions send each other."""

import pickle
from dataclasses import dataclass, field
from typing import Any, Literal

LENGTH_BYTES = 8

Reading = Literal["none", "copied", "looked_up"]
"""What a function did with the chat messages that it was given."""


@dataclass(frozen=True)
class Failure:
    """Why a call, or one completion of it, has no value."""

    kind: Literal["error", "outage", "timeout", "crash"]
    summary: str
    """Follows the function's name in a sentence, as in "raised KeyError: 'a' (mine.py, line 3)"."""
    traceback: str = ""


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_keyword: bool


@dataclass(frozen=True)
class Call:
    function: str
    lists: dict[str, list[Any]]
    """The arguments that have an item for each completion."""
    size: int
    shared: dict[str, Any] = field(default_factory=dict)
    loggers: tuple[str, ...] = ()
    """The keywords under which the function gets a logger."""
    is_one_at_a_time: bool = False
    watches_messages: bool = False
    seed: int | None = None


@dataclass(frozen=True)
class Reply:
    values: list[float | Failure | None] | Failure
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extra_columns: dict[str, list[Any]] = field(default_factory=dict)
    reading: Reading = "none"
    seconds: float = 0

    @property
    def has_failure(self) -> bool:
        return isinstance(self.values, Failure) or any(isinstance(each, Failure) for each in self.values)


def framed(message: object) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(LENGTH_BYTES) + data
