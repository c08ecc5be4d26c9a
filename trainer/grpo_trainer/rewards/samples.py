"""What rewards are given, and what they give back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from grpo_api.service_keys import Keys


@dataclass(frozen=True)
class Sample:
    """One completion to grade."""

    prompt: Sequence[Mapping[str, str]]
    completion: str
    completion_ids: Sequence[int]
    row: Mapping[str, Any]
    group: int
    """Shared by the completions of one prompt, which may be on several ranks."""
    think_opened: bool = False
    """The rendered prompt ends with an open <think>."""
    prompt_text: str | None = None
    """The row's prompt as it is written, if that is text and not messages."""
    place: str = ""
    """Where a person finds the row."""
    earlier: Sequence[Mapping[str, Any]] = ()
    """With tools: the replies and the results between the prompt and this completion."""


@dataclass(frozen=True)
class GradingContext:
    """What the rewards need to know of the run."""

    max_completion_tokens: int
    sandbox_url: str | None = None
    sandbox_token: str | None = field(default=None, repr=False)
    workers: int = 1
    """Processes that judge maths."""
    on_wait: Callable[[str | None], None] = lambda reason: None
    """Called with the reason while an outage makes grading wait, and with None when it is over."""
    max_wait_seconds: float | None = None
    """How long an outage may make grading, or a tool, wait before an error is raised. None waits for ever."""
    max_outage_share: float = 0.1
    """The share of a batch's programs that may go ungraded. Past it, grading waits."""
    retry_seconds: float = 0.5
    """The first pause before the sandbox, a judge or an MCP server is tried again. Later ones double."""
    on_progress: Callable[[], None] = lambda: None
    """Called, from any thread, whenever a slow grade is finished: a sign of life in a long batch."""
    import_seconds: float = 1800
    """How long the modules of users' functions may take to import. They may load a model."""
    service_keys: Keys = field(default_factory=dict, repr=False)
    """Those of judges and of servers. One whose Secret is "" is for the judges that name none."""


@dataclass(frozen=True)
class Mark:
    """One reward's opinion of one completion."""

    value: float | None
    event: str | None = None
    """A key of `Scores.counts` that this completion adds one to."""
    leaves_group: bool = False
    """The completion cannot be compared with the others of its group, so all its rewards are None."""
    detail: str | None = None
    """What went wrong, for a person to read."""
    costs: Mapping[str, int] = field(default_factory=dict, compare=False)
    """What it adds to other keys of `Scores.counts`, such as a judge's tokens."""


OUTAGE = Mark(None, "outages", leaves_group=True)


def bad_row(cause: str) -> Mark:
    """The mark of a completion whose row the reward cannot use. `cause` names the column and the fix."""
    return Mark(None, "bad_rows", leaves_group=True, detail=cause)


@dataclass(frozen=True)
class Grade:
    """The marks of one completion, in the order of the rewards, before its group is known."""

    marks: tuple[Mark, ...]
    group: int
    characters: int

    @property
    def leaves_group(self) -> bool:
        return any(mark.leaves_group for mark in self.marks)


@dataclass(frozen=True)
class Scores:
    """Final values, by completion and then by reward, and the counts of mishaps and of costs."""

    values: list[list[float | None]]
    counts: dict[str, int]
