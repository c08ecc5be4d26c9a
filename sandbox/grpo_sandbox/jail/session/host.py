"""The router's side of sessions in the jail: starts the nursery, and gets keepers from it."""

import contextlib
import marshal
import site
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..job import CannotIsolateError, JailError, longest_wall_seconds
from ..warden import ENVIRONMENT, python_paths
from . import messages
from .messages import Limits, Reply, Request

KEEPER_SECONDS = 60
"""How long a keeper may take over anything but a command."""

_ENTER = (
    f"import sys; sys.path[0] = sys.argv[1]; from {__package__}.nursery import main; main(int(sys.argv[2]))"
)
_ENVIRONMENT = {
    **{name: value for name, value in ENVIRONMENT.items() if name != "LD_BIND_NOW"},
    "TERM": "dumb",
    # Git gives up on a system file that exists and cannot be read, and commits nothing without a name.
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "agent" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "agent@localhost" for role in ("AUTHOR", "COMMITTER")},
}
# A new interpreter reads it, even if this one was started without `site` and knows of no virtual environment.
_VENV_FILE = str(Path(sys.executable).parents[1] / "pyvenv.cfg")
_NO_LANDLOCK = (
    "sessions need Landlock, which this sandbox lacks: nothing else keeps one session from another's files. "
    "Use nodes or a runtime class with Linux 5.13 or later and Landlock"
)


def patience_seconds(request: Request) -> float:
    """After this long without an answer, the keeper itself has failed."""
    return longest_wall_seconds(request.seconds) + KEEPER_SECONDS


def reply_of(message: Any) -> Reply:
    if message is None or isinstance(message, str):
        raise JailError(message or "the session's keeper ended")
    return Reply(*message)


class Host:
    """The nursery starts when it is first needed, and again if it has died."""

    def __init__(self, limits: Limits, landlock_abi: int) -> None:
        if not landlock_abi:
            raise CannotIsolateError(_NO_LANDLOCK)
        self._settings: dict[str, Any] = {
            "limits": tuple(limits),
            "abi": landlock_abi,
            "folder": tempfile.gettempdir(),
            "python_paths": [*python_paths(), *site.getsitepackages(), _VENV_FILE],
        }
        self._nursery: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def connect(self) -> socket.socket:
        """The socket of a new keeper, which sends an empty reply when it is ready.

        Raises `BlockingIOError` while the nursery has more to start than its socket holds.
        """
        if self._nursery and self._nursery[0].poll() is not None:
            self.close()
        self._nursery = self._nursery or self._start()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._nursery[1], [b"+"], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        root = Path(__file__).parents[3]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-S", "-s", "-B", "-c", _ENTER, str(root), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=_ENVIRONMENT,
                cwd="/",
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        ours.send(marshal.dumps(self._settings))
        ours.setblocking(False)
        return process, ours

    def close(self) -> None:
        """The nursery ends after the last keeper."""
        if self._nursery:
            process, connection = self._nursery
            self._nursery = None
            connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)


class BlockingSession:
    """A session for a caller with no event loop."""

    def __init__(self, host: Host) -> None:
        self._connection = host.connect()
        self._connection.settimeout(KEEPER_SECONDS)
        reply_of(messages.receive(self._connection))

    def call(self, request: Request) -> Reply:
        self._connection.settimeout(patience_seconds(request))
        self._connection.sendall(messages.frame(request))
        return reply_of(messages.receive(self._connection))

    def close(self) -> None:
        """Returns when its processes and files are gone."""
        with self._connection:
            self._connection.shutdown(socket.SHUT_WR)
            while self._connection.recv(1 << 16):
                pass
