"""What the router and a keeper say to each other, as marshalled tuples that each follow their length."""

import marshal
import socket
import struct
from typing import Any, Literal, NamedTuple

MAX_TASKS = 64
MAX_OPEN_FILES = 256
MAX_ENTRIES = 20_000
MAX_DEPTH = 64

# What the model reads at the end of an output, in the jail and in a pod alike.
OUT_OF_TIME = "Stopped after the time limit of {:g} s."
OUT_OF_MEMORY = "Stopped: the session may use {} MiB of memory."
OUT_OF_TASKS = "Stopped: the session may have {} processes and threads."
SIGNALLED = "Ended by signal {}: {}."
STATE_LOST = "The Python interpreter was restarted, and its variables are lost."

HEADER = struct.Struct("I")

Excess = Literal["time", "memory", "processes", "disk"]


class Limits(NamedTuple):
    memory_bytes: int
    disk_bytes: int
    output_bytes: int
    """Of one call."""
    file_bytes: int
    """Of a file that is read."""


class Request(NamedTuple):
    kind: Literal["Shell", "Python", "Write", "Read", "EndProcesses"]
    subject: bytes = b""
    """The command, the cell or the path."""
    content: bytes = b""
    seconds: float = 0.0
    ceiling_bytes: int | None = None
    """The memory that the machine has left for the session, which may be less than its limit."""


class Reply(NamedTuple):
    data: bytes = b""
    """The output, or the file."""
    exit_code: int | None = None
    exceeded: Excess | None = None
    is_cut: bool = False
    error: str = ""
    """The name of the `errno` with which a file could not be moved."""
    kept_bytes: int = 0
    """The memory that the session's processes hold until the next call."""
    lacks_room: bool = False
    """The call was stopped at its ceiling, within its own limit. That is an outage."""


class RouterGone(Exception):
    """The router has closed the session, or has died."""


def frame(message: tuple[Any, ...] | str) -> bytes:
    """A string is the reason why a keeper gives up."""
    body = marshal.dumps(message if isinstance(message, str) else tuple(message))
    return HEADER.pack(len(body)) + body


def receive(connection: socket.socket) -> Any:
    """The next message, or None if the other side has closed."""
    header = _exactly(connection, HEADER.size)
    body = header and _exactly(connection, HEADER.unpack(header)[0])
    return marshal.loads(body) if body else None


def _exactly(connection: socket.socket, size: int) -> bytearray | None:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(min(size - len(data), 1 << 20))):
            return None
        data += part
    return data
