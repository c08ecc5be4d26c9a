"""Lets the process hold thousands of connections."""

import contextlib
import resource

_OPEN_FILES = 65536


def raise_open_file_limit() -> None:
    """A request under way takes one file, a session two, and an episode may have its own event loop."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
