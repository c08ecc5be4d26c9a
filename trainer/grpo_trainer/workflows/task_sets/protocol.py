"""What the trainer and the worker send each other. Both import it, so it needs only the standard library."""

from dataclasses import dataclass
from typing import Any, Literal

BEAT_SECONDS = 0.25


@dataclass(frozen=True)
class Selection:
    """A selection names some of a task set's tasks."""

    split: str | None = None
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Load:
    """The first message to a worker."""

    taskset: str
    options: dict[str, Any]
    selection: Selection
    split_field: str
    """Where the manifest has the selection."""
    is_unconfined: bool
    block_seconds: float
    """Code that keeps the event loop for this long is interrupted."""
    compared_with: Selection | None = None


@dataclass(frozen=True)
class Listed:
    """One task, as the trainer knows it."""

    position: int
    """Among all that the task set loads."""
    digest: str
    """Of all its data but its position and its names."""
    prompt_digest: str


@dataclass(frozen=True)
class Loaded:
    tasks: list[Listed]
    runs_commands: bool
    names_images: bool
    compared_digests: frozenset[str] | None
    """Those of the tasks in `compared_with`, if they could be loaded."""


@dataclass(frozen=True)
class Failure:
    message: str
    is_outage: bool = False


@dataclass(frozen=True)
class Beat:
    """The worker's event loop is turning."""


@dataclass(frozen=True)
class Play:
    episode: int
    task: int
    """Its index in `Loaded.tasks`."""


@dataclass(frozen=True)
class Cancel:
    episode: int


@dataclass(frozen=True)
class Complete:
    """Asks for a chat completion. The answer is its status, content type and text."""

    trace: str
    role: str
    body: bytes


@dataclass(frozen=True)
class UseSession:
    """Calls a method of a sandbox session, which its first use opens. `run` gives output and exit code."""

    session: str
    image: str | None
    method: Literal["run", "write", "read", "close"]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Ask:
    episode: int
    number: int
    request: Complete | UseSession


@dataclass(frozen=True)
class Answer:
    number: int
    value: Any
    """A `Failure`, if a session has refused the call."""


@dataclass(frozen=True)
class Scored:
    """One run of one agent, which `verifiers` calls a trace."""

    trace: str
    is_trainable: bool
    reward: float | None
    rewards: dict[str, float]
    """Each one's value, before its weight."""
    metrics: dict[str, float]
    stop_condition: str | None
    failure: Failure | None


@dataclass(frozen=True)
class Played:
    episode: int
    traces: list[Scored]
    failure: Failure | None
    """That of the code around the agents."""
