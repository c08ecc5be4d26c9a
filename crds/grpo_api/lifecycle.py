"""The parts of a spec that say when a run gets its nodes, where it starts from, and when it is stopped."""

from typing import ClassVar, Literal

from pydantic import Field

from grpo_api.base import ApiModel, ObjectName, Rule

_DAY = 86400


class Topology(ApiModel):
    """Keeps the training pods near each other, by Kueue's topology-aware scheduling."""

    level: str = Field(
        max_length=317,
        pattern=r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$",
        examples=["topology.kubernetes.io/zone", "example.com/rack"],
        description="A node label among the levels of Kueue's Topology. The pods share one value of it.",
    )
    mode: Literal["Required", "Preferred"] = Field(
        "Required", description="Where no such place has room, Required waits and Preferred spreads wider."
    )


class Scheduling(ApiModel):
    """Queues and gangs, for the workload and the side Jobs."""

    queue_name: str | None = Field(
        None,
        max_length=63,
        pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$",
        description="A LocalQueue of Kueue. Workloads are then created suspended, for Kueue to start.",
    )
    scheduler_name: ObjectName | None = Field(None, description="The pods' scheduler, such as `volcano`.")
    gang: bool = Field(False, description="Ask that scheduler to start all training pods or none.")
    topology: Topology | None = Field(None, description="Where Kueue places the training pods.")

    rules: ClassVar = (
        Rule["Scheduling"](
            cel="!self.gang || has(self.schedulerName)",
            is_broken=lambda scheduling: scheduling.gang and scheduling.scheduler_name is None,
            message="the default scheduler knows no gangs; name one that does, such as volcano",
            field="schedulerName",
        ),
        Rule["Scheduling"](
            cel="!has(self.topology) || has(self.queueName)",
            is_broken=lambda scheduling: scheduling.topology is not None and scheduling.queue_name is None,
            message="only Kueue places by topology; name a LocalQueue, or remove topology",
            field="queueName",
        ),
    )


class ResumeFrom(ApiModel):
    """A checkpoint of another run. Training goes on from its weights, optimiser and step."""

    claim_name: ObjectName | None = Field(
        None, description="That run's `status.storage.claimName`. `grpo run` ignores it."
    )
    folder: str = Field(
        min_length=1,
        max_length=1024,
        description="That run's `status.storage.folder`. With no claim, its `status.storage.url`, or a path "
        "that the trainer can read.",
    )
    step: int | None = Field(None, ge=1, le=10**9 - 1, description="The checkpoint. Defaults to the newest.")


class Stalls(ApiModel):
    """What counts as a stall, and what follows. Each token, grade and micro-batch on any rank is work."""

    after_seconds: int = Field(900, ge=5, le=7 * _DAY, description="Time with no work that makes a stall.")
    loading_seconds: int = Field(
        3600, ge=5, le=7 * _DAY, description="The same, while the model and the data load."
    )
    action: Literal["Restart", "Report"] = Field(
        "Restart", description="Restart also ends the attempt, which counts as a crash."
    )

    def limit_seconds(self, activity: str) -> int:
        return self.loading_seconds if activity == "loading" else self.after_seconds


class Health(ApiModel):
    """What follows from the diagnosis of learning."""

    on_divergence: Literal["Stop", "Continue"] = Field(
        "Stop", description="Whether a diverged run fails. Weights that are not finite always end it."
    )
