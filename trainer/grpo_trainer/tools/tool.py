"""What every kind of tool is, and what it is given to work with."""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpo_api.base import Json
from grpo_trainer.core.episode import CallError
from grpo_trainer.runtime.playing_now import waiting

T = TypeVar("T")


@dataclass(frozen=True)
class Answer:
    """What the model reads after a call."""

    text: str
    error: CallError | None = None


@dataclass
class Workplace:
    """Holds what the calls of one episode share, such as its sandbox session. One task uses it."""

    timeout_seconds: float
    _stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    _opened: dict[Hashable, Any] = field(default_factory=dict)

    def provide(self, key: Hashable, opened: object) -> None:
        """Has the calls use this in place of opening their own. It stays for its owner to close."""
        self._opened[key] = opened

    async def shared(self, key: Hashable, opener: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        """Opens it on first use. A wait for it is not the model's doing, and costs the episode no time."""
        if key not in self._opened:
            with waiting():
                self._opened[key] = await self._stack.enter_async_context(opener())
        found: T = self._opened[key]
        return found

    async def aclose(self) -> None:
        await self._stack.aclose()


@dataclass(frozen=True)
class LoadedTool:
    name: str
    description: str
    parameters: Json
    """The JSON Schema of its arguments."""
    call: Callable[[Json, Workplace], Awaitable[Answer]]
    """Gets the arguments unchecked. It raises only for what is not the model's doing."""
    label: str
    """Its name in metrics, which a server's tools share."""
    trial: Json | None = None
    """Arguments with which it must succeed, if any are known."""
    may_destroy: bool = False

    @property
    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def timed_out(workplace: Workplace) -> Answer:
    return Answer(f"Error: the call took more than {workplace.timeout_seconds:g} seconds.", "TimedOut")
