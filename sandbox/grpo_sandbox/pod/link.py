"""What a pod and its router say to each other, a line of JSON each. The router does not trust the pod."""

import base64
import json
import socket
from collections.abc import Mapping
from typing import Any

_BINARY = ("subject", "content", "data")


def to_line(fields: Mapping[str, Any]) -> bytes:
    texts = {name: base64.b64encode(fields[name]).decode() for name in _BINARY if name in fields}
    return json.dumps({**fields, **texts}).encode() + b"\n"


def from_line(line: bytes) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(line)
    return fields | {name: base64.b64decode(fields[name]) for name in _BINARY if name in fields}


def keep_alive(connection: socket.socket) -> None:
    """The connection then fails within 30 s if the other side's node vanishes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 5),
        (socket.TCP_KEEPCNT, 4),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
