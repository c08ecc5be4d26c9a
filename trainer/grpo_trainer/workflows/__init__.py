"""What a workflow is given, and what it may return. Users' own need nothing else of this package."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from grpo_api.episodes import RewardedEnding

if TYPE_CHECKING:
    from openai import AsyncOpenAI

    from grpo_trainer.workflows.end_state.task_session import TaskSession

MODEL = "policy"
"""The endpoint has one model, and takes any name for it."""


class Caller(Protocol):
    """Calls made with its client, or with its address and key, are the turns of one trajectory."""

    @property
    def client(self) -> "AsyncOpenAI": ...

    @property
    def base_url(self) -> str: ...

    @property
    def api_key(self) -> str: ...


class Task(Caller, Protocol):
    """A task is one row of the data set, for one episode. It is also the caller of the role `agent`."""

    @property
    def row(self) -> dict[str, Any]: ...

    @property
    def messages(self) -> list[Any]:
        """The row's prompt, with the system prompt. Empty if the data has no prompt column."""

    @property
    def tools(self) -> list[Any] | None:
        """Those of the row's column `tools`, to pass to the client with the messages."""

    @property
    def seed(self) -> int:
        """For whatever is random in the episode, so that a resumed run repeats it. Below 2**32."""

    def trajectory(self, role: str) -> Caller:
        """Starts a further trajectory. It is compared with those of the same role in the task's group."""

    def workspace(self) -> AbstractAsyncContextManager["TaskSession"]:
        """Opens a session in which the row's task is set up. It needs the reward `end_state`.

        The task's tests run when the block ends, and `grade` then counts them.
        """

    async def grade(self, reply: str) -> float | None:
        """Gives the weighted sum of the run's `rewards`, or None if none of them can judge it."""


Rewards = float | Mapping[Caller, float | Sequence[float] | None]
"""One number for all trajectories; or for each that is to be trained on a number, or one for each turn."""


@dataclass(frozen=True)
class Outcome:
    """A workflow returns an outcome if it has more to say than its rewards."""

    rewards: Rewards
    is_success: bool | None = None
    """By default, whether the last trajectory has earned `workflow.successReward`."""
    ending: RewardedEnding | None = None
    """By default ReplyTooLong if a reply was cut off, and otherwise Done."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Their means are logged as `episodes/<name>`."""
