"""The status of a run."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from grpo_api.base import Document
from grpo_api.envelope import Backend

MAX_MESSAGE_CHARS = 2048
MAX_METRICS = 64
MAX_EXPORTS = 64

Phase = Literal["Pending", "Running", "Restarting", "Succeeded", "Failed"]
Activity = Literal["loading", "generating", "grading", "updating", "syncing", "saving", "done"]
Reason = Annotated[str, Field(max_length=64, pattern=r"^[A-Z][A-Za-z0-9]*$")]
Message = Annotated[str, Field(max_length=MAX_MESSAGE_CHARS)]
Name = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=0, le=2**53)]


class Condition(Document):
    """One fact about the run, in the form that `kubectl wait` reads."""

    type: Reason = Field(description="StorageReady, SandboxReady, Running, Succeeded or Failed.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: Reason = Field(description="Why, for programs.")
    message: Message = Field(description="Why, and what to do, for people.")
    observed_generation: int = Field(description="The generation of the spec that this describes.")
    last_transition_time: datetime = Field(description="When `status` last changed.")


class Progress(Document):
    """How far training has come."""

    step: Count = Field(0, description="Optimiser steps done.")
    total_steps: Count | None = Field(None, description="Steps in all, once the data is loaded.")
    activity: Activity = Field("loading", description="What rank 0 is doing.")
    reward: float | None = Field(None, description="Mean weighted reward of the newest batch.")
    eta_seconds: Count | None = Field(None, description="Time left at the recent pace.")
    prompts: Count | None = Field(None, description="Prompts that training uses.")
    dropped_prompts: Count | None = Field(None, description="Prompts dropped as too long or empty.")
    metrics: dict[Name, float] = Field(
        {}, max_length=MAX_METRICS, description="The newest finite metrics, under TRL's names."
    )
    waiting: Message | None = Field(None, description="Why the step waits, while a grader is unavailable.")


class Display(Document):
    """Progress as text, for `kubectl get`."""

    step: Name | None = Field(None, description="Step of total.")
    reward: Name | None = Field(None, description="The reward, rounded.")
    eta: Name | None = Field(None, description="Time left.")


class Checkpoint(Document):
    """A saved model."""

    step: Count = Field(description="The step after which it was saved.")
    path: str = Field(max_length=1024, description="The folder of its export, below the run's folder.")


class Attempt(Document):
    """One start of the training pods."""

    number: int = Field(ge=1, description="Counts from 1.")
    kind: Backend = Field(description="Kind of its workload.")
    name: Name = Field(description="Name of its workload.")


class Interruption(Document):
    """Why an attempt ended before training did."""

    attempt: int = Field(ge=1, description="The attempt that ended.")
    reason: Reason = Field(description="The cause, for programs.")
    message: Message = Field(description="The cause, with the rank and the end of its log where known.")
    time: datetime = Field(description="When the operator saw it.")
    retry_time: datetime | None = Field(None, description="The earliest start of the next attempt.")


class Location(Document):
    """Where the run's files are."""

    claim_name: Name = Field(description="The volume claim.")
    folder: Name = Field(description="The run's folder on it.")


class Status(Document):
    """What the operator has observed."""

    phase: Phase = Field(
        "Pending", description="A summary of the conditions. Succeeded and Failed are final."
    )
    observed_generation: int | None = Field(None, description="The generation of the spec last acted on.")
    conditions: list[Condition] = Field(
        [],
        max_length=32,
        description="Facts about the run, with reasons.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    progress: Progress | None = Field(None, description="How far training has come.")
    display: Display | None = Field(None, description="Progress as text, for `kubectl get`.")
    checkpoints: list[Checkpoint] = Field(
        [], max_length=MAX_EXPORTS, description="Saved models, oldest first."
    )
    storage: Location | None = Field(None, description="Where the run's files are.")
    attempt: Attempt | None = Field(None, description="The newest attempt.")
    crashes: Count = Field(0, description="Attempts that counted against `restarts.limit`.")
    last_interruption: Interruption | None = Field(None, description="Why an attempt last ended early.")
    start_time: datetime | None = Field(
        None, description="When a trainer first ran. It fixes part of the spec."
    )
    completion_time: datetime | None = Field(None, description="When the run succeeded or failed.")

    @property
    def is_final(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def condition(self, type_: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type_), None)
