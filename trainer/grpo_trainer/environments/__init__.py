"""What a text environment is. Users' own need these two names and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Transition:
    """A transition says what one action did."""

    observation: str
    reward: float = 0.0
    is_over: bool = False
    is_success: bool = False
    """Counts only together with `is_over`."""
    is_valid: bool = True
    """False costs the format penalty."""
    is_effective: bool = True
    """Whether the state changed."""


class TextEnvironment(Protocol):
    """One object plays one episode, in a thread of its own. If it has `close()`, that is called last."""

    @property
    def instruction(self) -> str:
        """The rules, and what the symbols mean. `reset` may change them."""

    @property
    def actions(self) -> Sequence[str] | None:
        """The names that `step` takes. None takes any text."""

    def reset(self, seed: int) -> str:
        """The first observation. The same seed must give the same puzzle."""

    def step(self, action: str) -> Transition: ...
