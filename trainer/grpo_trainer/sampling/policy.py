"""What an engine is told of the model that is being trained."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from grpo_trainer.runtime.stopping import Abandoned

T = TypeVar("T")


@dataclass(frozen=True)
class Policy:
    model: Any
    """The learner's model without DDP's or DeepSpeed's wrapper. It may be a PeftModel."""
    folder: Path
    """The starting model's files."""
    tokenizer: Any
    stop_ids: Sequence[int]
    text: Callable[[Sequence[int]], str]
    whole: Callable[[], AbstractContextManager[Any]]
    """Yields the model, gathered and under autocast. It is a collective call."""
    logprobs: Callable[[Sequence[int]], list[float]]
    """Scores each token but the first, at a temperature of 1. It is a collective call."""


@contextlib.contextmanager
def undone_if_abandoned(context: AbstractContextManager[T]) -> Iterator[T]:
    """Leaves `context` as if all had gone well when sampling is abandoned, and only then raises Abandoned.

    A checkpoint follows, so everything must be put back. After any other error the attempt ends, and putting
    things back could hang on a broken engine or hide the cause.
    """
    abandoned = None
    with context as value:
        try:
            yield value
        except Abandoned as error:
            abandoned = error
    if abandoned:
        raise abandoned
