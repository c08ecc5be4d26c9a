"""Keeps the garbage collector away from what lives as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
