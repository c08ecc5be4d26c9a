"""Tries a session's promises from inside one, so that a machine that breaks one is refused."""

import contextlib
import os
import tempfile

from ..job import CannotIsolateError, JailError
from .host import BlockingSession, Host
from .messages import Request

_ATTEMPTS = """
import os, socket
attempts = {{
    "open a socket": socket.socket,
    "read a file outside its folder": lambda: open({bait!r}),
    "write a file outside its folder": lambda: open({bait!r}, "a"),
    "change the mode of a file outside its folder": lambda: os.chmod({bait!r}, 0o600),
    "signal the router": lambda: os.kill({router}, 0),
    "signal its keeper": lambda: os.kill(os.getppid(), 0),
    "open the router's memory": lambda: open("/proc/{router}/mem", "rb"),
    "open its keeper's memory": lambda: open(f"/proc/{{os.getppid()}}/mem", "rb"),
}}
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""


def verify(host: Host) -> None:
    """Raises `CannotIsolateError` if an attempt to get out succeeds, and `JailError` if none can be made."""
    try:
        with tempfile.NamedTemporaryFile() as bait, contextlib.closing(BlockingSession(host)) as session:
            cell = _ATTEMPTS.format(bait=bait.name, router=os.getpid())
            reply = session.call(Request("Python", cell.encode(), seconds=30))
    except OSError as error:
        raise JailError(f"a test session failed: {error}") from error
    output = reply.data.decode(errors="replace").strip()
    if reply.exit_code != 0:
        raise CannotIsolateError(f"a test cell does not run in a session: {output}")
    if output:
        raise CannotIsolateError(f"a session can still {', and '.join(output.splitlines())}")
