"""What a first manifest is made from."""

from dataclasses import dataclass
from enum import StrEnum


class Task(StrEnum):
    MATHS = "maths"
    CODE = "code"
    COUNTDOWN = "countdown"
    TOOLS = "tools"
    CUSTOM = "custom"
    SFT = "sft"
    RETRIEVER = "retriever"


@dataclass(frozen=True)
class Columns:
    task: Task
    prompt: str | None = None
    """For SFT with no `answer`, the column that holds whole examples."""
    answer: str | None = None
    """The gold answer, the tests, or the reply to imitate."""
    holds_messages: bool = False
    picks: int | None = None
    """For a retriever, the most gold passages of a question."""
