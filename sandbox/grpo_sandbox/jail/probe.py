"""Tries the jail's promises from inside it, so that a machine that breaks one is refused."""

import os
import tempfile
from pathlib import Path

from .job import MAX_TASKS, CannotIsolateError, JailError, Job
from .warden import Warden

CANARY = Job("script", b"print(int(input()) + 1)", b"41")
CANARY_OUTPUT = b"42\n"

_ATTEMPTS = b"""
import os, socket, sys, threading
path, router, tasks, has_landlock = sys.argv[1], *map(int, sys.argv[2:])

def many_threads():
    threading.stack_size(1 << 18)
    for _ in range(2 * tasks):
        threading.Thread(target=threading.Event().wait, daemon=True).start()

attempts = {
    "open a socket": socket.socket,
    "write a file outside its folder": lambda: open(path, "a"),
    "signal the router": lambda: os.kill(router, 0),
    "open the router's memory": lambda: open(f"/proc/{router}/mem", "rb"),
    "open its parent's memory": lambda: open(f"/proc/{os.getppid()}/mem", "rb"),
    "start any number of threads": many_threads,
}
if has_landlock:
    attempts["read a file outside its folder"] = lambda: open(path)
for name, attempt in attempts.items():
    try:
        attempt()
        print(name)
    except (OSError, RuntimeError):
        pass
"""


def verify(warden: Warden) -> None:
    """Raises `CannotIsolateError` unless a program runs and every attempt to get out fails."""
    try:
        [canary] = warden.run([CANARY])
        with tempfile.TemporaryDirectory() as folder:
            bait = Path(folder, "bait")
            bait.touch()
            args = [str(value) for value in (bait, os.getpid(), MAX_TASKS, warden.landlock_abi)]
            [attempts] = warden.run([Job("script", _ATTEMPTS, args=args)])
    except (JailError, OSError) as error:
        raise CannotIsolateError(str(error)) from error
    if canary.stdout != CANARY_OUTPUT or not attempts.succeeded:
        failed = attempts if canary.stdout == CANARY_OUTPUT else canary
        reason = failed.stderr.decode(errors="replace").strip() or f"status {failed.status}"
        raise CannotIsolateError(f"a test program does not run in the jail: {reason}")
    if breaches := attempts.stdout.decode().splitlines():
        raise CannotIsolateError(f"a program in the jail can still {', and '.join(breaches)}")
