"""Where a run's allocated time went: as its trainer notes it, and as the status gives it."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from grpo_api.base import Document

Part = Literal["Kept", "StartUp", "Stalls", "Redone", "Saves"]
Parts = dict[Part, float]
"""Seconds."""

LABELS: dict[Part, str] = {
    "Kept": "kept steps",
    "StartUp": "start-up",
    "Stalls": "stalls",
    "Redone": "redone steps",
    "Saves": "saves",
}
FIELDS: dict[Part, str] = {
    "Kept": "kept_seconds",
    "StartUp": "start_up_seconds",
    "Stalls": "stall_seconds",
    "Redone": "redone_seconds",
    "Saves": "save_seconds",
}
_OTHER_THAN_STEPS: dict[str, Part] = {"loading": "StartUp", "saving": "Saves", "done": "Saves"}
_MOST_SECONDS = 1e9


def part_of(activity: str) -> Part:
    """What the time of one of rank 0's activities counts as, unless it stalls or its step is lost."""
    return _OTHER_THAN_STEPS.get(activity, "Kept")


def estimated(seconds: Mapping[str, float], whole: float = 0) -> Parts:
    """For a trainer that keeps no timesheet, from its `seconds` in each activity of the steps that stand.

    The rest of the `whole` counts as redone.
    """
    parts: Parts = dict.fromkeys(FIELDS, 0.0)
    for activity, spent in seconds.items():
        parts[part_of(activity)] += min(max(spent, 0), _MOST_SECONDS)
    return parts | {"Redone": max(whole - sum(parts.values()), 0)}


class _Division(Document):
    kept_seconds: float = Field(0, ge=0, description="Steps that stand, and the one under way.")
    start_up_seconds: float = Field(
        0, ge=0, description="Each attempt's time before its first step: images, checks and loading."
    )
    stall_seconds: float = Field(
        0, ge=0, description="Hangs, outages, and the time that pods outlast their trainer."
    )
    redone_seconds: float = Field(0, ge=0, description="Steps that were lost, or given up.")
    save_seconds: float = Field(0, ge=0, description="Time in which training waited for a save.")
    unsaved_seconds: float = Field(
        0, ge=0, description="The part of `keptSeconds` that no checkpoint holds yet."
    )

    def parts(self) -> Parts:
        return {part: getattr(self, name) for part, name in FIELDS.items()}

    def with_parts(self, parts: Parts, *, unsaved: float) -> Self:
        seconds = {FIELDS[part]: round(max(spent, 0.0), 3) for part, spent in parts.items()}
        unsaved = min(round(max(unsaved, 0.0), 3), seconds["kept_seconds"])
        return self.model_copy(update=seconds | {"unsaved_seconds": unsaved})


class Timesheet(_Division):
    """Rank 0's time over all attempts. It is in the progress document, and in the run's folder."""

    time: AwareDatetime
    """When it was made."""
    training_start_time: AwareDatetime | None = None
    """When this attempt's start-up ended."""
    earlier_end_time: AwareDatetime | None = None
    """The `time` of the timesheet that this attempt has taken over."""

    @model_validator(mode="after")
    def _is_plausible(self) -> Self:
        if max(self.unsaved_seconds, *self.parts().values()) > _MOST_SECONDS:
            raise ValueError(f"no part of a timesheet can be over {_MOST_SECONDS:g} s")
        return self


class Gap(Document):
    """A stretch in which the operator was down, and the pods went."""

    start_time: datetime = Field(description="Until when they are counted.")
    end_time: datetime = Field(description="When they were found gone.")


class Goodput(_Division):
    """The time in which training pods have had nodes, over all attempts, in five parts."""

    share: float = Field(0, ge=0, le=1, description="The goodput: `keptSeconds` of `allocatedSeconds`.")
    allocated_seconds: float = Field(0, ge=0, description="The sum of the five parts.")
    count_time: datetime = Field(description="The time up to which they are counted.")
    accruing: Part | None = Field(
        None, description="The part that the time since then goes to, while a training pod has a node."
    )
    attempt: int = Field(0, ge=0, description="The newest attempt that is counted.")
    gap: Gap | None = Field(None, description="Time that only the next trainer can account for.")

    def with_parts(self, parts: Parts, *, unsaved: float) -> Self:
        new = super().with_parts(parts, unsaved=unsaved)
        whole = round(sum(new.parts().values()), 3)
        share = min(round(new.kept_seconds / whole, 4), 1.0) if whole else 0.0
        return new.model_copy(update={"allocated_seconds": whole, "share": share})

    def with_more(self, part: Part, seconds: float) -> Self:
        parts = self.parts()
        parts[part] += seconds
        return self.with_parts(parts, unsaved=self.unsaved_seconds + (seconds if part == "Kept" else 0))

    def at(self, now: datetime) -> Self:
        """With the time since the last count."""
        if self.accruing is None or now <= self.count_time:
            return self
        later = self.with_more(self.accruing, (now - self.count_time).total_seconds())
        return later.model_copy(update={"count_time": now})
