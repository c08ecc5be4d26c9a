"""Notices whether a function reads the chat messages that it is given.

One that was written for strings never looks inside a message. It may still return numbers, as `len` works on
a list and many functions catch every exception, so its result alone does not tell.
"""

from collections.abc import Iterator
from typing import Any

from grpo_trainer.rewards.custom.protocol import Reading


class Watcher:
    def __init__(self) -> None:
        self.reading: Reading = "none"

    def watch(self, lists: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """The same arguments, with messages that report to this watcher."""
        watched = {
            name: [[_Message(message, self) for message in chat] for chat in lists[name]]
            for name in ("prompts", "completions")
            if name in lists
        }
        return lists | watched

    def note(self, reading: Reading) -> None:
        if self.reading != "looked_up":
            self.reading = reading


class _Message(dict[str, Any]):
    def __init__(self, message: dict[str, Any], watcher: Watcher) -> None:
        super().__init__(message)
        self._watcher = watcher

    def __getitem__(self, key: str) -> Any:
        self._watcher.note("looked_up")
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        self._watcher.note("looked_up")
        return super().get(key, default)

    def pop(self, key: str, /, *default: Any) -> Any:
        self._watcher.note("looked_up")
        return super().pop(key, *default)

    # With an __iter__ of its own, `dict(message)`, `copy` and `**message` go through __getitem__.
    def __iter__(self) -> Iterator[str]:
        self._watcher.note("copied")
        return super().__iter__()

    def items(self) -> Any:
        self._watcher.note("copied")
        return super().items()

    def values(self) -> Any:
        self._watcher.note("copied")
        return super().values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (list(self.items()),)
