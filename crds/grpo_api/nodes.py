"""The nodes that a run has had trouble with."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from grpo_api import GROUP
from grpo_api.base import Document

MAX_BAD_NODES = 16
MAX_SUSPECTS = 4
"""The most nodes that one attempt can blame."""
CHECK_FAILED = "NodeCheckFailed"
CLEAR_ANNOTATION = f"{GROUP}/clear-bad-nodes"
"""On a run. Each new value empties `status.badNodes`."""

NodeName = Annotated[str, Field(max_length=253)]


class BadNode(Document):
    """A node that has failed its check, or has been blamed for the end of an attempt."""

    name: NodeName = Field(description="The node's name.")
    state: Literal["Suspected", "Avoided", "LastResort"] = Field(
        description="Suspected: blamed once, and still used. Avoided: no training pod is put on it. "
        "LastResort: the pods found no other place, so it is used if need be."
    )
    reason: str = Field(max_length=64, description="Why the attempt ended that it was last blamed for.")
    blames: int = Field(ge=1, description="Attempts that it has been blamed for.")
    attempt: int = Field(ge=1, description="The last of them.")
    time: datetime = Field(description="When that ended.")
    saved_step: int = Field(ge=0, description="The run's `savedStep` then.")
    pod: int | None = Field(
        None, ge=0, description="The number of its pod then, if the fault may also have been the run's own."
    )
