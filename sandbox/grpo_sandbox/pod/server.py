"""The first process of a session's pod: it connects to its router, and serves that one session."""

import contextlib
import encodings.idna  # noqa: F401 - sockets load it late, and the kit holds only what has been imported
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from ..jail.job import MIB
from ..jail.session.messages import Reply, Request, RouterGone
from . import files
from .commands import Commands
from .link import from_line, keep_alive, to_line
from .walls import raise_walls

_CONNECT_SECONDS = 60
_TRIAL_SECONDS = 10
# Commands are stopped this far below the container's limit, at which the kernel may end this process too.
_RESERVE_BYTES = 256 * MIB


def _connect(host: str, port: int) -> socket.socket:
    """A NetworkPolicy can take some seconds to admit a new pod."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return socket.create_connection((host, port), timeout=2)
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"It cannot reach its router at {host}, port {port}: {error}.")
            time.sleep(0.5)


def _is_writable(path: str | Path) -> bool:
    return os.access(path, os.W_OK | os.X_OK)


def _working_folder() -> Path:
    """The image's. An image that names none gives a user other than root nowhere to work, and no home."""
    if not _is_writable(os.environ.get("HOME", "")):
        os.environ["HOME"] = tempfile.mkdtemp(prefix="home-")
    folder = Path.cwd()
    return Path(os.environ["HOME"]) if folder == Path("/") and not _is_writable(folder) else folder


def _prepare() -> tuple[Path, str]:
    """The working folder, and why this image cannot hold a session, if it cannot."""
    fix = "Give that user the folder in the image, or set sandbox.pods.root"
    if not os.access("/bin/sh", os.X_OK):
        return Path(), "it has no /bin/sh"
    try:
        folder = _working_folder()
    except OSError:
        return Path(), f"user {os.getuid()} cannot write in its /tmp. {fix}"
    return folder, "" if _is_writable(folder) else f"user {os.getuid()} cannot write in its {folder}. {fix}"


def _try_shell(commands: Commands) -> str:
    """Why no command can run, if none can. Each would fail as if by the model's fault."""
    reply = commands.execute(Request("Shell", b":", seconds=_TRIAL_SECONDS))
    return f"its shell does not run. {reply.data.decode(errors='replace')}" if reply.exit_code else ""


def _serve(router: socket.socket, memory_limit: int) -> None:
    with router.makefile("rb") as lines:
        terms = from_line(lines.readline())
        raise_walls(has_network=terms["has_network"])
        folder, flaw = _prepare()
        memory = memory_limit - min(_RESERVE_BYTES, memory_limit // 2)
        commands = Commands(router, folder, memory, terms["output_bytes"])
        router.sendall(to_line({"error": flaw or _try_shell(commands)}))
        while True:
            commands.wait_for_router()
            if not (line := lines.readline()).endswith(b"\n"):
                return
            request, reply = Request(**from_line(line)), Reply()
            if request.kind == "EndProcesses":
                commands.end_processes()
            elif request.kind in ("Read", "Write"):
                reply = files.move(request, folder, terms["file_bytes"])
            else:
                reply = commands.execute(request)
            router.sendall(to_line(reply._asdict()))
            del line, request, reply


def main() -> None:
    """The arguments are the router's host and port, the ticket, and the container's memory in bytes."""
    if os.getpid() != 1:
        sys.exit("A session's server kills every process that it can see, so it runs only as process 1.")
    host, port, ticket, memory_limit = sys.argv[1:]
    for name in [name for name in os.environ if name.startswith("GRPO_")]:
        del os.environ[name]
    # Process 1 gets no signal from its container, unless it has a handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    with _connect(host, int(port)) as router, contextlib.suppress(RouterGone, ConnectionError, TimeoutError):
        router.settimeout(None)
        keep_alive(router)
        router.sendall(ticket.encode())
        _serve(router, int(memory_limit))
