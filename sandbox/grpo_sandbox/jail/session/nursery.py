"""The process that forks a keeper for each session, and clears up after one that is killed."""

import contextlib
import fcntl
import gc
import marshal
import os
import select
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

from .. import linux
from . import messages
from .folder import remove
from .keeper import Keeper
from .messages import Limits, RouterGone
from .processes import end_session

MESSAGE_BYTES = 1 << 16

_PREFIX = "grpo-session-"
# A folder is locked within this time of being made.
_YOUNG_SECONDS = 5


def main(descriptor: int) -> None:
    """Gets the settings, and then a socket for each session. Ends after the router and all keepers have."""
    router = socket.socket(fileno=os.dup(descriptor))
    os.close(descriptor)
    settings = marshal.loads(router.recv(MESSAGE_BYTES))
    linux.hide_memory()
    linux.drop_capabilities()
    linux.call("prctl", linux.PR_SET_CHILD_SUBREAPER, 1)
    # The router decides when sessions end, also where a signal goes to all of a service's processes.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    child_signals = linux.signal_descriptor(signal.SIGCHLD)
    _remove_leftovers(Path(settings["folder"]))
    gc.freeze()
    folders: dict[int, str] = {}
    sources = [child_signals, router.fileno()]
    while folders or router.fileno() in sources:
        if child_signals in select.select(sources, [], [])[0]:
            os.read(child_signals, 4096)
            _reap(folders)
            continue
        message, descriptors, _, _ = socket.recv_fds(router, 1, 1)
        if not message:
            sources.remove(router.fileno())
        for session in descriptors:
            with socket.socket(fileno=session) as connection:
                _start_keeper(connection, router, settings, folders)


def _remove_leftovers(parent: Path) -> None:
    """Removes the folders that no keeper has locked. A container that is killed leaves them on its volume."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _YOUNG_SECONDS:
                os.close(_lock(folder))
                remove(str(folder))


def _lock(folder: Path | str) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _start_keeper(
    connection: socket.socket, router: socket.socket, settings: dict[str, Any], folders: dict[int, str]
) -> None:
    folder = None
    try:
        folder = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX, dir=settings["folder"]))
        if (pid := linux.fork()) == 0:
            router.close()
            _keep(connection, folder, settings)
        folders[pid] = folder
    except OSError as error:
        if folder:
            remove(folder)
        with contextlib.suppress(OSError):
            connection.sendall(messages.frame(f"no keeper could start: {error}"))


def _keep(connection: socket.socket, folder: str, settings: dict[str, Any]) -> NoReturn:
    """The socket closes last, which tells the router that nothing is left of the session."""
    status = 1
    try:
        try:
            _lock(folder)
            limits = Limits(*settings["limits"])
            Keeper(connection, folder, limits, settings["abi"], settings["python_paths"]).serve()
        except (RouterGone, ConnectionError):
            pass
        except Exception as error:
            with contextlib.suppress(OSError):
                connection.sendall(messages.frame(f"the session's keeper failed: {error!r}"))
        remove(folder)
        status = 0
    finally:
        os._exit(status)


def _reap(folders: dict[int, str]) -> None:
    with contextlib.suppress(ChildProcessError):
        # Until a keeper is reaped, its id cannot go to another Unix session.
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            folder = folders.pop(ended.si_pid, None)
            if folder and (ended.si_code, ended.si_status) != (os.CLD_EXITED, 0):
                end_session(ended.si_pid)
                remove(folder)
            os.waitpid(ended.si_pid, 0)
