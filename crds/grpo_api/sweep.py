"""The GRPOSweep object: one template, and the runs that differ from it."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from pydantic import Field

from grpo_api.base import ApiModel, Document, Json, Rule, ShortText
from grpo_api.pods import Labels
from grpo_api.retired_args import rules_of_retired
from grpo_api.run import Resource, unchanged
from grpo_api.spec import GRPORunSpec
from grpo_api.status import Condition, Count, Name, Phase
from grpo_api.trainer_args import TrainerArgs

MAX_VARIANTS = 256
MAX_RUNGS = 16


class TemplateMetadata(ApiModel):
    """What each run's metadata gets."""

    labels: Labels | None = Field(None, description="Labels of the runs.")


class Template(ApiModel):
    """The run that each variant starts from. It must be valid as it stands."""

    metadata: TemplateMetadata | None = Field(None, description="What each run's metadata gets.")
    spec: GRPORunSpec = Field(description="The spec of a GRPORun.")


class Axis(ApiModel):
    """One field, and the values to try."""

    field: ShortText = Field(description="A path such as `training.learningRate` or `rewards.0.weight`.")
    values: list[Any] = Field(min_length=1, max_length=MAX_VARIANTS, description="Its values.")


class Variant(ApiModel):
    """One set of changes to the template."""

    name: str | None = Field(
        None,
        max_length=32,
        pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",
        examples=["high-rate"],
        description="The end of its run's name. Defaults to its place in the list, from 1.",
    )
    set: Json | None = Field(None, description="Values by path. Each replaces all that is at its path.")
    unset: list[ShortText] | None = Field(None, max_length=64, description="Paths to give their default.")


class Halving(ApiModel):
    """Successive halving. At each rung, runs that are clearly behind are suspended, and free their place."""

    first_step: int = Field(ge=1, le=10**9 - 1, description="The first rung.")
    factor: int = Field(
        2,
        ge=2,
        le=16,
        description="Each rung is at this many times the step of the last, and at least one in this many of "
        "the runs that reach it go on.",
    )
    standard_errors: float = Field(
        2.0,
        ge=0,
        le=10,
        description="A run is clearly behind when the best leads it by more than this many standard errors "
        "of the difference.",
    )

    def step_of(self, rung: int) -> int:
        return int(self.first_step * self.factor**rung)


class GRPOSweepSpec(ApiModel):
    """The runs to compare."""

    fixed_fields: ClassVar = ("template", "grid", "variants", "halving")

    template: Template = Field(description="The run that each variant starts from.")
    grid: list[Axis] | None = Field(
        None, min_length=1, max_length=16, description="Each combination is run, for each of `variants`."
    )
    variants: list[Variant] | None = Field(
        None, min_length=1, max_length=MAX_VARIANTS, description="Sets of changes, one for each run."
    )
    max_concurrent: int = Field(1, ge=1, le=MAX_VARIANTS, description="Runs that train at once.")
    halving: Halving | None = Field(None, description="Suspend the runs that are clearly behind.")
    suspend: bool = Field(False, description="Suspend every run, and start no other, until this is false.")

    rules: ClassVar = (
        Rule["GRPOSweepSpec"](
            cel="has(self.grid) || has(self.variants)",
            is_broken=lambda spec: not (spec.grid or spec.variants),
            message="set grid, variants or both; each gives the runs to compare",
        ),
        Rule["GRPOSweepSpec"](
            cel="!has(self.halving) || size(self.template.spec.benchmarks) > 0",
            is_broken=lambda spec: spec.halving is not None and not spec.template.spec.benchmarks,
            message="halving compares scores; add a benchmark to the template",
            field="halving",
        ),
    )


class Rung(Document):
    """A run's first score at or after one rung of halving."""

    step: Count = Field(description="The step of that checkpoint.")
    score: float = Field(description="Its score.")
    stderr: float = Field(description="Its standard error.")


class Entry(Document):
    """One run of a sweep."""

    run: Name = Field(description="The name of the GRPORun.")
    changes: Name = Field(description="How it differs from the template.")
    phase: Literal[Phase, "Waiting", "Halted", "Deleted"] = Field(
        "Waiting",
        description="The run's phase. Waiting: not yet made. Halted: suspended by halving. Deleted: removed "
        "before it ended.",
    )
    reason: Name | None = Field(None, description="Why it failed, or is not running.")
    step: Count | None = Field(None, description="Optimiser steps done.")
    score: float | None = Field(None, description="The score of its best checkpoint.")
    stderr: float | None = Field(None, description="Its standard error.")
    problem_count: Count | None = Field(None, alias="problems", description="Problems that it covers.")
    best_step: Count | None = Field(None, description="The step of that checkpoint. 0 is the starting model.")
    revision: Name | None = Field(None, description="That checkpoint's branch on the Hub.")
    reward: float | None = Field(None, description="Mean reward of its newest batch.")
    mean_reward: float | None = Field(None, description="Mean reward of its recent batches.")
    unranked: Name | None = Field(
        None, description="The setting that keeps its figure from being compared with those of the others."
    )
    rungs: list[Rung] = Field([], max_length=MAX_RUNGS, description="Its scores at the rungs of halving.")


class SweepDisplay(Document):
    """Progress as text, for `kubectl get`."""

    done: Name = Field(description="Runs that have ended, of all.")
    best: Name | None = Field(None, description="The leading run, with its figure.")


class SweepStatus(Document):
    """What the operator has observed."""

    phase: Literal["Pending", "Running", "Suspended", "Succeeded", "Failed"] = Field(
        "Pending", description="Succeeded: every run has ended or is halted, and one at least has succeeded."
    )
    observed_generation: int | None = Field(None, description="The generation of the spec last acted on.")
    conditions: list[Condition] = Field(
        [],
        max_length=8,
        description="Running, Succeeded and Failed, with reasons.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    ranked_by: Name | None = Field(
        None, description="The benchmark that picks the template's best checkpoint; with none, `reward`."
    )
    leaderboard: list[Entry] = Field([], max_length=MAX_VARIANTS, description="Every run, best first.")
    display: SweepDisplay | None = Field(None, description="Progress as text, for `kubectl get`.")
    start_time: datetime | None = Field(None, description="When the first run was made. It fixes the runs.")
    completion_time: datetime | None = Field(None, description="When the sweep succeeded or failed.")

    @property
    def is_final(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def condition(self, type_: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type_), None)


class GRPOSweep(Resource):
    """GRPO runs that differ in a few fields, and their leaderboard."""

    short_name: ClassVar = "sweep"

    kind: Literal["GRPOSweep"]
    spec: GRPOSweepSpec = Field(description="The runs to compare.")
    status: SweepStatus | None = Field(None, description="What the operator has observed.")

    rules: ClassVar = (
        *Resource.rules,
        *(unchanged(GRPOSweepSpec, path) for path in GRPOSweepSpec.fixed_fields),
        *rules_of_retired(TrainerArgs, "spec.template.spec"),
    )
