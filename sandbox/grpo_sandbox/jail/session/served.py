"""Serves one session at a time from inside a remote notebook kernel."""

from collections.abc import Callable

from .. import remote
from ..job import CannotIsolateError, JailError
from . import probe
from .host import BlockingSession, Host
from .messages import Limits, Request


class _Served:
    def __init__(self) -> None:
        self._host: Host | None = None
        self._session: BlockingSession | None = None

    def open(self, limits: list[int], landlock_abi: int) -> None:
        if self._host is None:
            host = Host(Limits(*limits), landlock_abi)
            probe.verify(host)
            self._host = host
        self._session = BlockingSession(self._host)

    def call(self, request: list[object]) -> object:
        if self._session is None:
            raise JailError("the sandbox has no session")
        return self._session.call(Request._make(request))

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None


_served = _Served()
_ACTIONS: dict[str, Callable[..., object]] = {
    "open": _served.open,
    "call": _served.call,
    "close": _served.close,
}
_last: dict[str, dict[str, object]] = {}


def perform(key: str, action: str, packed_arguments: str) -> None:
    """Prints the result. With the key of the last action, it prints that one's again and does nothing."""
    if key not in _last:
        _last.clear()
        _last[key] = {"error": "the action was interrupted", "lasting": False}
        try:
            _last[key] = {"value": _ACTIONS[action](*remote.unpack(packed_arguments))}
        except (JailError, OSError) as error:
            _last[key] = {"error": str(error), "lasting": isinstance(error, CannotIsolateError)}
    remote.reply(**_last[key])
