"""The process that serves one session's calls."""

import contextlib
import errno
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from .. import linux, usage
from ..job import MIB
from ..seccomp import Question
from . import messages, repl
from .confinement import Confinement, shell
from .disk import Disk
from .folder import Folder
from .gate import Gate
from .messages import MAX_DEPTH, MAX_ENTRIES, MAX_TASKS, Excess, Limits, Reply, Request, RouterGone
from .meter import SAMPLE_SECONDS, Meter
from .output import Output
from .processes import Processes

_REPL = Path(repl.__file__).read_text()
_LONGEST_REST_SECONDS = 30
_LONGEST_VFORK_SECONDS = 2
# Files get their times from a coarse clock.
_CLOCK_SLACK_SECONDS = 0.01
# With these the machine has failed, and not the session.
_FAULTS = (errno.ENOSPC, errno.EIO, errno.EROFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def _readable(descriptors: Iterable[int], seconds: float = 0) -> list[int]:
    """Unlike `select`, this leaves out a listener whose processes have all ended."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, events in poller.poll(seconds * 1000) if events & select.POLLIN]


class Keeper:
    def __init__(
        self, router: socket.socket, path: str, limits: Limits, abi: int, python_paths: Sequence[str]
    ) -> None:
        os.setsid()
        linux.call("prctl", linux.PR_SET_CHILD_SUBREAPER, 1)
        self._router = router
        self._limits = limits
        self._folder = Folder(path)
        self._disk = Disk(self._folder, limits.disk_bytes)
        self._processes = Processes()
        self._gate = Gate(self._processes, self._folder)
        self._confinement = Confinement(self._folder, limits, abi, python_paths)
        self._output = Output(limits.output_bytes)
        self._child_signals = linux.signal_descriptor(signal.SIGCHLD)
        self._listeners: set[int] = set()
        self._interpreter: int | None = None
        self._cells: socket.socket | None = None
        self._unsent = b""
        self._kept_bytes = 0

    def serve(self) -> None:
        """Returns when the router closes the session, with no process left."""
        try:
            self._router.sendall(messages.frame(Reply()))
            while request := self._next_request():
                reply = self._perform(request)
                self._router.sendall(messages.frame(reply._replace(kept_bytes=self._kept_bytes)))
                # Either can hold a whole file.
                del request, reply
        finally:
            self._processes.end()
            self._processes.reap()

    def _next_request(self) -> Request | None:
        """Meanwhile, pauses any process whose start was under way when the others were paused."""
        rest = SAMPLE_SECONDS
        while self._processes.exist and not select.select([self._router], [], [], rest)[0]:
            self._processes.pause()
            rest = min(4 * rest, _LONGEST_REST_SECONDS)
        message = messages.receive(self._router)
        return Request(*message) if message else None

    def _perform(self, request: Request) -> Reply:
        if request.kind == "EndProcesses":
            self._end()
            self._output.take([])
            self._kept_bytes = 0
            return Reply()
        return self._move(request) if request.kind in ("Read", "Write") else self._execute(request)

    def _move(self, request: Request) -> Reply:
        try:
            if request.kind == "Read":
                return Reply(self._folder.read(request.subject, self._limits.file_bytes))
            self._folder.write(request.subject, request.content, self._disk.reserve)
        except OSError as error:
            if error.errno is None or error.errno in _FAULTS:
                raise
            return Reply(error=errno.errorcode[error.errno])
        return Reply()

    def _execute(self, request: Request) -> Reply:
        began = time.time() - _CLOCK_SLACK_SECONDS
        had_interpreter = self._interpreter is not None or request.kind == "Python"
        meter = Meter(self._processes, self._disk, self._limits.memory_bytes, request)
        self._processes.resume()
        is_cell = request.kind == "Python"
        leader = (
            self._send_cell(request.subject) if is_cell else self._start([shell(), "-c", request.subject])
        )
        status, exceeded = self._watch(leader, meter)
        if exceeded:
            self._end(spared=self._interpreter if exceeded == "time" and not is_cell else None)
        self._processes.pause()
        if (left := meter.conclude()) == "memory":
            self._processes.resume()
            left = self._recount(meter)
            self._processes.pause()
        if left:
            self._end()
            exceeded = left
            if meter.conclude() == "disk":
                self._disk.trim(began)
        self._kept_bytes = meter.resident_bytes
        self._reap()
        notes = [self._explain(exceeded, request.seconds)] if exceeded else []
        if status is not None and status < 0 and not exceeded:
            notes.append(messages.SIGNALLED.format(-status, signal.strsignal(-status)))
        if had_interpreter and self._interpreter is None:
            notes.append(messages.STATE_LOST)
        output, is_cut = self._output.take(notes)
        exit_code = None if status is None or exceeded else status if status >= 0 else 128 - status
        return Reply(output, exit_code, exceeded, is_cut, lacks_room=meter.lacks_room)

    def _start(self, command: Sequence[str | bytes], cells: socket.socket | None = None) -> int:
        # An earlier command may have changed this for all that share the pipe.
        os.set_blocking(self._output.writer, True)
        descriptors = {0: 0, 1: self._output.writer, 2: self._output.writer}
        self._processes.admit_task()
        pid, listener = self._confinement.start(
            command, descriptors | ({repl.CELLS_FD: cells.fileno()} if cells else {})
        )
        self._listeners.add(listener)
        return pid

    def _send_cell(self, source: bytes) -> int:
        if self._interpreter is None:
            self._cells, theirs = socket.socketpair()
            self._cells.setblocking(False)
            with theirs:
                self._interpreter = self._start([sys.executable, "-P", "-u", "-c", _REPL], theirs)
        self._unsent = b"%d\n%b" % (len(source), source)
        return self._interpreter

    def _watch(self, leader: int, meter: Meter) -> tuple[int | None, Excess | None]:
        """Serves the processes until the call has an exit status, or goes past a limit."""
        cells = self._cells if leader == self._interpreter else None
        always = (self._router.fileno(), self._output.reader, self._child_signals)
        while not (exceeded := self._sample(meter, cells)):
            poller = select.poll()
            for descriptor in (*always, *self._listeners):
                poller.register(descriptor, select.POLLIN)
            if cells:
                poller.register(cells, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            events = dict(poller.poll(SAMPLE_SECONDS * 1000))
            if self._router.fileno() in events:
                raise RouterGone
            if self._output.reader in events:
                self._output.collect()
            began = time.process_time()
            if not self._answer(events):
                return None, "processes"
            meter.charge(time.process_time() - began)
            if cells and cells.fileno() in events:
                if answer := self._exchange(cells):
                    return answer[-1], None
                # Without its socket the interpreter can only end, or run out of time.
                cells = cells if answer is None else None
            if self._child_signals in events:
                os.read(self._child_signals, 4096)
                if leader in (ended := self._reap()):
                    return ended[leader], None
        return None, exceeded

    def _sample(self, meter: Meter, cells: socket.socket | None) -> Excess | None:
        def is_awaited() -> bool:
            sources = [self._output.reader, self._child_signals, *self._listeners]
            return bool(_readable([*sources, cells.fileno()] if cells else sources))

        exceeded = meter.sample(is_awaited)
        return self._recount(meter) if exceeded == "memory" else exceeded

    def _recount(self, meter: Meter) -> Excess | None:
        """Counts memory again, once each child of a vfork has its own. Meanwhile, no more may start."""
        held: list[tuple[int, Question]] = []
        deadline = time.monotonic() + _LONGEST_VFORK_SECONDS
        pids = self._processes.listed()
        while time.monotonic() < deadline:
            owners = [pid for pid in pids if not usage.borrows_memory(pid)]
            if owners == pids:
                break
            # The wait must give no time to a process that does grow past the limit.
            if exceeded := meter.recount(owners):
                return exceeded
            for listener in _readable(self._listeners, SAMPLE_SECONDS / 10):
                self._gate.answer(listener, held)
        if exceeded := meter.recount(pids):
            return exceeded
        return None if all(self._gate.admit(*each) for each in held) else "processes"

    def _answer(self, events: dict[int, int]) -> bool:
        """False if the session wants more tasks than it may have."""
        for listener in self._listeners & events.keys():
            if not events[listener] & select.POLLIN:
                self._listeners.remove(listener)
                os.close(listener)
            elif not self._gate.answer(listener):
                return False
        return True

    def _exchange(self, cells: socket.socket) -> bytes | None:
        """Sends more of the cell. Returns the answer, which is empty if none can come, or None as yet."""
        try:
            if self._unsent:
                with contextlib.suppress(BlockingIOError):
                    self._unsent = self._unsent[cells.send(self._unsent) :]
            return cells.recv(4096)
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""

    def _reap(self) -> dict[int, int]:
        ended = self._processes.reap()
        if self._interpreter in ended:
            self._drop_interpreter()
        return ended

    def _end(self, spared: int | None = None) -> None:
        self._processes.end(spared)
        self._reap()
        if spared is None:
            self._drop_interpreter()

    def _drop_interpreter(self) -> None:
        if self._cells:
            self._cells.close()
        self._interpreter = self._cells = None

    def _explain(self, exceeded: Excess, seconds: float) -> str:
        return {
            "time": messages.OUT_OF_TIME.format(seconds),
            "memory": messages.OUT_OF_MEMORY.format(self._limits.memory_bytes // MIB),
            "processes": messages.OUT_OF_TASKS.format(MAX_TASKS),
            "disk": f"Stopped: the session may keep {self._limits.disk_bytes // MIB} MiB in {MAX_ENTRIES} "
            f"files and folders, {MAX_DEPTH} deep. New files were removed until the rest fit.",
        }[exceeded]
