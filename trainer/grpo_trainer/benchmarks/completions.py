"""A model's answer to one problem, as it is kept."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Completion:
    """One line of `completions.jsonl`."""

    id: str
    sample: int
    completion: str
    finish: Literal["stop", "length", "prompt_too_long", "given"]
    tokens: int | None = None
    think_opened: bool = False
    """The rendered prompt ends with an open <think>."""
    key: str = ""
    """A digest of all that went into it: the model, the engine, the prompt, the sampling and the seed."""
    completion_ids: list[int] = field(default_factory=list)
    """Only for a custom benchmark, whose reward may read them."""
