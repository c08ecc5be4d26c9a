"""Adjusts the process for playing many episodes at once."""

import contextlib
import gc
import resource
from collections.abc import Iterator

_OPEN_FILES = 65536
_FEW_EPISODES = 128


def raise_open_file_limit() -> None:
    """An episode may have an event loop of its own, and connections to the endpoint and to the sampler."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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
