"""What an engine is asked, and what it answers."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """One completion. It always fits the model's context."""

    key: str
    prompt_ids: tuple[int, ...]
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Reply:
    key: str
    token_ids: list[int]
    """With the token that ended it, if one did."""


@dataclass(frozen=True)
class Setup:
    """All that decides how tokens are drawn. The model's own generation_config.json has no say."""

    folder: Path
    dtype: str
    trust_remote_code: bool
    temperature: float
    top_p: float
    top_k: int
    stop_ids: tuple[int, ...]
    tensor_parallel: int = 1


Engine = Callable[[Setup, Sequence[Request]], Generator[Reply, None, None]]
"""Loads the model, and yields each reply as soon as it has ended, in any order."""
