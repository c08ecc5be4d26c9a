"""Keeps the garbage collector away from objects that are going to stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FEW_EPISODES = 128


@contextmanager
def frozen_imports() -> Iterator[None]:
    """For importing torch and TRL. Otherwise each full collection walks all their objects, as does the exit,
    and meanwhile the other ranks wait. Cycles among the objects that exist by the end are never freed."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def rarer_full_collections(episodes: int) -> Iterator[None]:
    """A full garbage collection walks the objects of all running episodes, so more of them need fewer."""
    young, middle, old = gc.get_threshold()
    if episodes <= _FEW_EPISODES:
        yield
        return
    gc.set_threshold(young, middle, old * episodes // _FEW_EPISODES)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
