"""Keeps TRL from pickling the prompts, completions and users' columns that it gathers for its logs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from trl.trainer import grpo_trainer

from grpo_trainer.runtime.ranks import Ranks


@contextmanager
def gathering_through(ranks: Ranks) -> Iterator[None]:
    pickling = grpo_trainer.gather_object
    # A user's reward can log any object, and a table of completions would show it as text anyway.
    grpo_trainer.gather_object = partial(ranks.gather, unknown=str)
    try:
        yield
    finally:
        grpo_trainer.gather_object = pickling
