"""Requests and replies between the tester and the program. While a side waits, it serves the other."""

import os
import struct
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from .handles import Handles
from .wire import Wire

# The jail puts a job's pipes on these descriptors.
_INCOMING, _OUTGOING = 4, 5
_LENGTH = struct.Struct("Q")


class Link:
    """A message is (kind, content, printed output). Each side says what it serves and how it ends."""

    def __init__(self, *, is_tester: bool) -> None:
        self.handles = Handles(self.ask, wary=is_tester)
        self.wire = Wire(self.handles, is_tester=is_tester)
        self._incoming = os.fdopen(_INCOMING, "rb")
        self._outgoing = os.fdopen(_OUTGOING, "wb")
        self._turn = threading.RLock()

    def perform(self, operation: str, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def end(self, reason: str) -> NoReturn:
        """Ends the process, because the other side is gone or makes no sense. No test can catch that."""
        raise NotImplementedError

    def take_printed(self) -> tuple[str, str]:
        """What was printed to standard output and error since the last message, for the other side."""
        return "", ""

    def show_printed(self, output: str, errors: str) -> None:
        """Takes what the other side printed."""

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Has the other side perform an operation. Returns or raises what that did."""
        with self._turn:
            self._send("request", (operation, *arguments))
            while True:
                kind, content, reached = self._receive()
                if kind == "return":
                    return content
                if kind == "raise":
                    raise content
                self._send(*self._answer(content), reached)

    def serve(self) -> NoReturn:
        """Answers requests for ever. Meanwhile other threads may ask, since the other side is listening."""
        self._turn.acquire()
        while True:
            _, request, reached = self._receive()
            self._turn.release()
            answer = self._answer(request)
            self._turn.acquire()
            self._send(*answer, reached)

    def _answer(self, request: Any) -> tuple[str, Any]:
        try:
            return "return", self.perform(request[0], request[1:])
        except BaseException as error:
            return "raise", error

    def _send(self, kind: str, content: Any, reached: Sequence[int] = ()) -> None:
        try:
            message = self.wire.pack((kind, content, *self.take_printed()), reached)
            self._outgoing.write(_LENGTH.pack(len(message)) + message)
            self._outgoing.flush()
        except Exception as error:
            self.end(f"a value could not be passed on: {type(error).__name__}: {error}")

    def _receive(self) -> tuple[str, Any, list[int]]:
        header = self._incoming.read(_LENGTH.size)
        if len(header) < _LENGTH.size:
            self.end("the program ended before it answered")
        try:
            message = self._incoming.read(*_LENGTH.unpack(header))
            (kind, content, output, errors), reached = self.wire.unpack(message)
            if not issubclass(
                type(content), {"request": tuple, "return": object, "raise": BaseException}[kind]
            ):
                raise ValueError(f"this is no {kind}")
            self.show_printed(output, errors)
        except BaseException as error:
            self.end(f"the program's answer cannot be read: {type(error).__name__}")
        return kind, content, reached
