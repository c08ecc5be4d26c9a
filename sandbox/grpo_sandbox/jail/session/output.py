"""Collects what a session's processes print, up to a size."""

import contextlib
import os

_PIPE_BYTES = 1 << 16


class Output:
    """One pipe for all of them, as a terminal would be. Of too much, the start and the end are kept."""

    def __init__(self, limit: int) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._half = limit // 2
        self._kept = bytearray()
        self._dropped = 0

    def collect(self) -> None:
        """Takes all that the pipe holds now."""
        with contextlib.suppress(BlockingIOError):
            self._kept += os.read(self.reader, _PIPE_BYTES)
        if (excess := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + excess]
            self._dropped += excess

    def take(self, notes: list[str]) -> tuple[bytes, bool]:
        """The output since the last time, with a line for each note, and whether it was cut."""
        self.collect()
        text, dropped = self._kept, self._dropped
        self._kept, self._dropped = bytearray(), 0
        if dropped:
            text[self._half : self._half] = b"\n[%d bytes are left out]\n" % dropped
        if notes and text and not text.endswith(b"\n"):
            text += b"\n"
        return bytes(text) + "".join(f"[{note}]\n" for note in notes).encode(), bool(dropped)
