"""The process of users' functions: imports them, and answers calls until its standard input ends."""

import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, BinaryIO

from grpo_trainer.rewards.custom.calling import Functions
from grpo_trainer.rewards.custom.protocol import LENGTH_BYTES, Call, framed
from grpo_trainer.runtime.redacted_output import redact_output

_PR_SET_PDEATHSIG = 1


class _Channel:
    """Takes over standard input and output, so that nothing a function reads or prints is a message."""

    def __init__(self) -> None:
        self._incoming: BinaryIO = os.fdopen(os.dup(0), "rb")
        self._outgoing: BinaryIO = os.fdopen(os.dup(1), "wb")
        self._sending = threading.Lock()
        self._nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._nowhere, 0)
        os.dup2(2, 1)
        os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        """A function's own child must not hold the pipes, or the trainer would not see this process end."""
        for file in (self._incoming, self._outgoing):
            os.dup2(self._nowhere, file.fileno(), inheritable=False)

    def receive(self) -> Any:
        """None once the trainer has closed its end."""
        length = self._incoming.read(LENGTH_BYTES)
        return pickle.loads(self._incoming.read(int.from_bytes(length))) if length else None

    def send(self, message: object) -> None:
        with self._sending:
            self._outgoing.write(framed(message))
            self._outgoing.flush()


def main() -> None:
    redact_output()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    channel, functions = _Channel(), Functions()
    sys.path[:], names = channel.receive()
    channel.send({name: functions.load(name) for name in names})
    for_main_thread: queue.SimpleQueue[tuple[int, Call] | None] = queue.SimpleQueue()

    def answer(number: int, call: Call) -> None:
        channel.send((number, functions.call(call)))

    def listen() -> None:
        try:
            for number, call, is_alone in iter(channel.receive, None):
                # math-verify and others set alarms, which only the main thread can do.
                if is_alone:
                    for_main_thread.put((number, call))
                else:
                    threading.Thread(target=answer, args=(number, call), daemon=True).start()
        finally:
            for_main_thread.put(None)

    threading.Thread(target=listen, daemon=True).start()
    for number, call in iter(for_main_thread.get, None):
        answer(number, call)


if __name__ == "__main__":
    main()
