"""Runs a pod's commands and cells, and holds all its processes to their limits. This is process 1."""

import contextlib
import os
import select
import shutil
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ..jail import linux, usage
from ..jail.job import MIB
from ..jail.session import messages, repl
from ..jail.session.messages import Excess, Reply, Request, RouterGone
from ..jail.session.output import Output

MAX_TASKS = 4096
_SAMPLE_SECONDS = 0.025
_NICENESS = 10
_CANNOT_START = 126
# As -P does in a new Python, so that the session's files do not stand in for the modules that this imports.
_REPL = f"import sys; sys.path[:] = filter(None, sys.path)\n{Path(repl.__file__).read_text()}"


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


class Commands:
    """SIGCHLD must be blocked. Background processes run on between calls."""

    def __init__(self, router: socket.socket, folder: Path, memory_bytes: int, output_bytes: int) -> None:
        self._router = router
        self._folder = folder
        self._memory_bytes = memory_bytes
        self._output = Output(output_bytes)
        self._child_signals = linux.signal_descriptor(signal.SIGCHLD)
        self._interpreter: int | None = None
        self._cells: socket.socket | None = None
        self._has_children = False
        self._sampled_at = 0.0
        self._notes: list[str] = []
        """For the end of the next output."""

    def wait_for_router(self) -> None:
        while self._router.fileno() not in self._poll():
            self._reap()
            if exceeded := self._sample():
                self._stop(exceeded)

    def execute(self, request: Request) -> Reply:
        is_cell = request.kind == "Python"
        try:
            leader = self._start_interpreter() if is_cell else self._start_shell(request.subject)
        except (OSError, ValueError) as error:
            return Reply(f"The command cannot start: {error}\n".encode(), _CANNOT_START)
        cell = b"%d\n%b" % (len(request.subject), request.subject) if is_cell else None
        status, exceeded = self._watch(leader, cell, time.monotonic() + request.seconds)
        if exceeded == "time":
            self._notes.append(messages.OUT_OF_TIME.format(request.seconds))
            _kill(-leader)
            _kill(leader)
            self._watch(leader, None, time.monotonic() + 5)
        elif exceeded:
            self._stop(exceeded)
        elif status is not None and status < 0:
            self._notes.append(messages.SIGNALLED.format(-status, signal.strsignal(-status)))
            status = 128 - status
        output, is_cut = self._output.take(self._notes)
        self._notes = []
        return Reply(output, status, exceeded, is_cut)

    def end_processes(self) -> None:
        """Also drops what they have printed."""
        self._kill_all()
        self._output.take([])
        self._notes = []

    def _start_shell(self, command: bytes) -> int:
        return self._start([shutil.which("bash") or "/bin/sh", "-c", command])

    def _start_interpreter(self) -> int:
        if self._interpreter is None:
            if not (python := shutil.which("python3") or shutil.which("python")):
                raise OSError("the image has no Python on its PATH")
            self._cells, theirs = socket.socketpair()
            self._cells.setblocking(False)
            with theirs:
                self._interpreter = self._start([python, "-u", "-c", _REPL], theirs)
        return self._interpreter

    def _start(self, command: Sequence[str | bytes], cells: socket.socket | None = None) -> int:
        # An earlier command may have made the pipe non-blocking, or have replaced or removed the folder.
        os.set_blocking(self._output.writer, True)
        with contextlib.suppress(OSError):
            os.chdir(self._folder)
        descriptors = [(self._output.writer, 1), (self._output.writer, 2)]
        descriptors += [(cells.fileno(), repl.CELLS_FD)] if cells else []
        pid = os.posix_spawn(
            command[0],
            list(command),
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, *pair) for pair in descriptors],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        self._has_children = True
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, pid, _NICENESS)
        return pid

    def _poll(self, cells: socket.socket | None = None, *, can_send: bool = False) -> set[int]:
        poller = select.poll()
        for descriptor in (self._router.fileno(), self._output.reader, self._child_signals):
            poller.register(descriptor, select.POLLIN)
        if cells:
            poller.register(cells, select.POLLIN | (select.POLLOUT if can_send else 0))
        ready = {number for number, _ in poller.poll(_SAMPLE_SECONDS * 1000 if self._has_children else None)}
        self._output.collect()
        return ready

    def _watch(self, leader: int, unsent: bytes | None, deadline: float) -> tuple[int | None, Excess | None]:
        """Until the call has an exit status, or goes past a limit. `unsent` is a cell, or None."""
        cells = None if unsent is None else self._cells
        while time.monotonic() < deadline:
            ready = self._poll(cells, can_send=bool(unsent))
            if self._router.fileno() in ready:
                raise RouterGone
            if cells and cells.fileno() in ready:
                try:
                    unsent = unsent[cells.send(unsent) :] if unsent else None
                    if answer := cells.recv(4096):
                        return answer[-1], None
                    cells = None
                except BlockingIOError:
                    pass
                except ConnectionError:  # the interpreter can now only end, or run out of time
                    cells = None
            if leader in (ended := self._reap()):
                return ended[leader], None
            if exceeded := self._sample():
                return None, exceeded
        return None, "time"

    def _sample(self) -> Excess | None:
        if time.monotonic() - self._sampled_at < _SAMPLE_SECONDS:
            return None
        pids = [pid for pid in usage.numbered("/proc") if pid != 1]
        used, exceeded = usage.measure(pids), None
        # The sum is quick, and counts shared pages many times.
        if sum(each.resident_bytes for each in used.memory.values()) > self._memory_bytes:
            owners = [pid for pid in pids if not usage.borrows_memory(pid)]
            exceeded = usage.distinct_bytes(owners, 0) > self._memory_bytes
        self._sampled_at = time.monotonic()
        return "memory" if exceeded else "processes" if used.tasks > MAX_TASKS else None

    def _stop(self, exceeded: Excess) -> None:
        self._notes.append(
            messages.OUT_OF_MEMORY.format(self._memory_bytes // MIB)
            if exceeded == "memory"
            else messages.OUT_OF_TASKS.format(MAX_TASKS)
        )
        self._kill_all()

    def _kill_all(self) -> None:
        while self._has_children:
            # From process 1, this reaches every other process of the container at once.
            _kill(-1)
            self._poll()
            self._reap()

    def _reap(self) -> dict[int, int]:
        """The exit status, or minus the signal, of each child that has ended. Orphans are children too."""
        ended = {}
        with contextlib.suppress(BlockingIOError):
            os.read(self._child_signals, 4096)
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            self._has_children = False
        if self._cells and self._interpreter in ended:
            self._cells.close()
            self._interpreter = self._cells = None
            self._notes.append(messages.STATE_LOST)
        return ended
