"""Adjusts the garbage collector for playing many episodes at once."""

import contextlib
import gc
from collections.abc import Iterator

_FEW_EPISODES = 128


@contextlib.contextmanager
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
