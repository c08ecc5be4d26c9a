"""Connections to a `multiprocessing` manager, through the job's shared file, since programs get no sockets.

A listener has a fixed number of lines. A client takes a free one and rings; the server hands the line back
once both have hung up. No lock is shared, so a client that is killed holds up no other.
"""

import ctypes
import functools
import os
import sys
import time
from typing import Any, Self

from . import shared_file
from .job import MAX_TASKS
from .shared_file import SEMAPHORE_BYTES

_CHUNK_BYTES = 16 << 10
# How often one end that waits looks whether the other is still alive.
_PATIENCE_SECONDS = 0.05

_Semaphore = ctypes.c_int64 * (SEMAPHORE_BYTES // 8)


class _End(ctypes.Structure):
    """One end of a line, with the chunk that it is sending."""

    _fields_ = (
        ("filled", _Semaphore),
        ("emptied", _Semaphore),
        ("pid", ctypes.c_int),
        ("hung_up", ctypes.c_bool),
        ("is_last", ctypes.c_bool),
        ("size", ctypes.c_int),
        ("chunk", ctypes.c_ubyte * _CHUNK_BYTES),
    )


class _Line(ctypes.Structure):
    _fields_ = (
        ("free", _Semaphore),
        ("returned", _Semaphore),
        ("ringing", ctypes.c_bool),
        ("client", _End),
        ("server", _End),
    )


class _Exchange(ctypes.Structure):
    _fields_ = (("bell", _Semaphore), ("lines", _Line * MAX_TASKS))


@functools.cache
def _exchange_at(offset: int) -> _Exchange:
    return _Exchange.from_buffer(shared_file.map_region(offset, ctypes.sizeof(_Exchange)))


def _semaphore(field: Any) -> Any:
    return shared_file.semaphore_at(ctypes.addressof(field))


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def _reset(line: _Line) -> None:
    for end in (line.client, line.server):
        shared_file.set_semaphore(ctypes.addressof(end.filled), 0)
        shared_file.set_semaphore(ctypes.addressof(end.emptied), 1)
        end.hung_up, end.size = False, 0
    shared_file.set_semaphore(ctypes.addressof(line.returned), 0)
    line.server.pid = os.getpid()


class Connection:
    """What a manager and its proxies use of `multiprocessing.connection.Connection`."""

    def __init__(self, line: _Line, *, is_server: bool) -> None:
        self._line = line
        self._is_server = is_server
        self._own, self._other = (line.server, line.client) if is_server else (line.client, line.server)
        self._pid = os.getpid()
        self.closed = False

    def _other_has_left(self) -> bool:
        return self._other.hung_up or not _is_alive(self._other.pid)

    def _wait(self, field: Any) -> bool:
        """False if the other end left first."""
        semaphore = _semaphore(field)
        while not self._other_has_left():
            if semaphore.acquire(True, _PATIENCE_SECONDS):
                return True
        return False

    def send_bytes(self, data: bytes) -> None:
        own, data = self._own, bytes(data)
        for start in range(0, len(data) or 1, _CHUNK_BYTES):
            if self.closed or not self._wait(own.emptied):
                raise BrokenPipeError("the connection to the manager is closed")
            chunk = data[start : start + _CHUNK_BYTES]
            ctypes.memmove(own.chunk, chunk, len(chunk))
            own.is_last = start + _CHUNK_BYTES >= len(data)
            # One more than the length, so that 0 means that there is no chunk.
            own.size = len(chunk) + 1
            _semaphore(own.filled).release()

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        other, chunks, is_last = self._other, [], False
        while not is_last:
            # What was sent before a hang-up can still be read.
            self._wait(other.filled)
            if not other.size:
                raise EOFError
            chunks.append(ctypes.string_at(other.chunk, other.size - 1))
            is_last, other.size = other.is_last, 0
            _semaphore(other.emptied).release()
        return b"".join(chunks)

    def send(self, value: object) -> None:
        self.send_bytes(sys.modules["multiprocessing.reduction"].ForkingPickler.dumps(value))

    def recv(self) -> Any:
        return sys.modules["multiprocessing.reduction"].ForkingPickler.loads(self.recv_bytes())

    def close(self) -> None:
        # A fork that drops its copy must not hang up for its parent.
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        self._own.hung_up = True
        _semaphore(self._own.filled).release()
        if not self._is_server:
            _semaphore(self._line.returned).release()
            return
        # The client may still be reading the last reply.
        returned = _semaphore(self._line.returned)
        while not returned.acquire(True, _PATIENCE_SECONDS) and _is_alive(self._other.pid):
            pass
        _reset(self._line)
        _semaphore(self._line.free).release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Listener:
    """Stands in for `multiprocessing.connection.Listener`. Its address is an offset in the shared file."""

    def __init__(self, address: object = None, backlog: int = 1) -> None:
        self.address = shared_file.reserve(ctypes.sizeof(_Exchange))
        self._exchange = _exchange_at(self.address)
        shared_file.set_semaphore(ctypes.addressof(self._exchange.bell), 0)
        for line in self._exchange.lines:
            _reset(line)
            shared_file.set_semaphore(ctypes.addressof(line.free), 1)

    def accept(self) -> Connection:
        while True:
            for line in self._exchange.lines:
                if line.ringing:
                    line.ringing = False
                    return Connection(line, is_server=True)
            _semaphore(self._exchange.bell).acquire()


def connect(address: int, authkey: bytes) -> Connection:
    """Stands in for `multiprocessing.connection.Client`."""
    exchange = _exchange_at(address)
    while _is_alive(exchange.lines[0].server.pid):
        for line in exchange.lines:
            if _semaphore(line.free).acquire(False):
                line.client.pid, line.ringing = os.getpid(), True
                _semaphore(exchange.bell).release()
                connection = Connection(line, is_server=False)
                handshake = sys.modules["multiprocessing.connection"]
                handshake.answer_challenge(connection, authkey)
                handshake.deliver_challenge(connection, authkey)
                return connection
        time.sleep(_PATIENCE_SECONDS)
    raise ConnectionRefusedError("the manager has ended")
