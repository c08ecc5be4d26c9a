"""The parts of a spec that say where and how a run is kept going, whatever it trains."""

import math
from datetime import timedelta
from typing import Annotated, ClassVar, Literal

from pydantic import Field, StringConstraints

from grpo_api.base import ApiModel, ObjectName, Rule, ShortText
from grpo_api.object_storage import URL_PATTERN
from grpo_api.pods import PodOptions, Size

DEFAULT_STORAGE_SIZE = "100Gi"

AccessMode = Literal["ReadWriteOnce", "ReadWriteMany"]
Backend = Literal["PyTorchJob", "JobSet", "Job"]
Percentage = Annotated[
    str, StringConstraints(max_length=8, pattern=r"^(100|[1-9][0-9]?(\.[0-9]+)?|0\.[0-9]*[1-9][0-9]*)%$")
]


class Workers(PodOptions):
    """The training pods. Container settings here are the trainer's."""

    nodes: int = Field(1, ge=1, le=512, description="Number of training pods.")
    gpus: int = Field(
        0, ge=0, le=72, description="Trainer GPUs in each pod, one process each. 0 trains on the CPU."
    )
    gpu_resource_name: ShortText = Field(
        "nvidia.com/gpu", description="The resource that a GPU is requested as."
    )
    backend: Backend | None = Field(
        None,
        description="The workload. Defaults to the chart's `backend`, or the first of these that is served.",
    )
    shared_memory_size: Size = Field("8Gi", description="Size limit of `/dev/shm`, which NCCL and vLLM use.")
    termination_grace_period_seconds: int = Field(
        300,
        ge=1,
        le=86400,
        description="Time that a pod gets to save when it is evicted or the run is suspended.",
    )

    @property
    def processes_per_node(self) -> int:
        return max(self.gpus, 1)

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node


class Storage(ApiModel):
    """The volume, or the object storage, for checkpoints, exports and logs."""

    url: str | None = Field(
        None,
        max_length=512,
        pattern=URL_PATTERN,
        examples=["s3://bucket/runs", "gs://bucket/runs"],
        description="Object storage to use instead of a volume. Each run gets a folder of its own below it.",
    )
    secret_name: ObjectName | None = Field(
        None,
        description="A Secret for `url`. For S3 it has `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`, and "
        "may have `AWS_ENDPOINT_URL`, `AWS_REGION` and `AWS_SESSION_TOKEN`. For GCS it has "
        "`GOOGLE_SERVICE_ACCOUNT_KEY`.",
    )
    service_account_name: ObjectName | None = Field(
        None,
        description="A ServiceAccount with a workload identity for `url`. The pods that use it run as this.",
    )
    size: Size | None = Field(
        None, description=f"Size of the claim that the operator makes. Defaults to {DEFAULT_STORAGE_SIZE}."
    )
    class_name: ObjectName | None = Field(None, description="Its StorageClass. Defaults to the cluster's.")
    access_mode: AccessMode | None = Field(
        None, description="Its mode. Defaults to ReadWriteOnce for one node and ReadWriteMany for several."
    )
    when_deleted: Literal["Retain", "Delete"] = Field(
        "Retain",
        description="What becomes of that claim, or of the folder below `url`, when the run is deleted.",
    )
    existing_claim: ObjectName | None = Field(
        None, description="A claim to use instead. Each run gets a folder of its own on it."
    )
    model_cache_claim: ObjectName | None = Field(
        None, description="A claim for downloads from the Hub, shared by runs. Defaults to the run's volume."
    )

    rules: ClassVar = (
        Rule["Storage"](
            cel="!has(self.existingClaim)"
            " || !(has(self.size) || has(self.className) || has(self.accessMode))",
            is_broken=lambda storage: (
                storage.existing_claim is not None
                and bool(storage.size or storage.class_name or storage.access_mode)
            ),
            message="an existing claim has its own size, class and mode; remove them or remove existingClaim",
            field="existingClaim",
        ),
        Rule["Storage"](
            cel="!has(self.existingClaim) || self.whenDeleted == 'Retain'",
            is_broken=lambda storage: storage.existing_claim is not None and storage.when_deleted != "Retain",
            message="an existing claim is never deleted; use Retain",
            field="whenDeleted",
        ),
        Rule["Storage"](
            cel="!has(self.url)"
            " || !(has(self.size) || has(self.className) || has(self.accessMode) || has(self.existingClaim))",
            is_broken=lambda storage: (
                storage.url is not None
                and bool(storage.size or storage.class_name or storage.access_mode or storage.existing_claim)
            ),
            message="object storage needs no claim; remove size, className, accessMode and existingClaim, or "
            "remove url",
            field="url",
        ),
        Rule["Storage"](
            cel="has(self.url) == (has(self.secretName) || has(self.serviceAccountName))",
            is_broken=lambda storage: (
                bool(storage.url) != bool(storage.secret_name or storage.service_account_name)
            ),
            message="object storage needs both a url and its credentials, in secretName or "
            "serviceAccountName; add what is missing",
            field="url",
        ),
    )


class Checkpoints(ApiModel):
    """When the run saves, and how much it keeps."""

    every: Annotated[int, Field(ge=1)] | Percentage = Field(
        "10%",
        examples=[50, "5%"],
        description="Steps between saves, or a percentage of all steps. It is rounded up to a whole number "
        "of generations. The last step is always saved.",
    )
    max_interval_seconds: int = Field(
        3600,
        ge=1,
        le=10**9,
        description="The longest time of training without a checkpoint. Saves that cost little come every 10 "
        "minutes. One that is due only by time has no export, so it is neither published nor benchmarked.",
    )
    keep: int = Field(
        2,
        ge=1,
        le=50,
        description="Newest saves kept on the volume. Older exports stay until they are published and "
        "benchmarked, and the best stays for good.",
    )

    def interval(self, total_steps: int) -> int:
        if isinstance(self.every, int):
            return self.every
        return max(1, math.ceil(round(total_steps * float(self.every.removesuffix("%")) / 100, 6)))


class Restarts(ApiModel):
    """What follows a crash. A deleted or preempted pod costs no retry."""

    limit: int = Field(
        3,
        ge=0,
        le=100,
        description="Crashes that are retried before the run fails. Each new checkpoint starts the count "
        "again.",
    )
    backoff_seconds: int = Field(
        10, ge=0, le=3600, description="Wait after the first crash. It doubles with each, up to an hour."
    )

    def backoff(self, failures: int, *, longest_seconds: int) -> timedelta:
        seconds = self.backoff_seconds * 2 ** min(failures - 1, 20) if failures else 0
        return timedelta(seconds=min(seconds, longest_seconds))


class Wandb(ApiModel):
    """Weights & Biases."""

    project: ShortText = Field(description="The project to log to.")
    entity: ShortText | None = Field(None, description="The team or user that owns it.")
    group: ShortText | None = Field(None, description="A group for related runs.")
    secret_name: ObjectName | None = Field(
        None, description="A Secret whose key `WANDB_API_KEY` holds the key."
    )


class Logging(ApiModel):
    """Where metrics go, beside the run's status and `metrics.jsonl`."""

    tensorboard: bool = Field(True, description="Write TensorBoard events to the run's folder.")
    wandb: Wandb | None = Field(None, description="Log to Weights & Biases.")
    completions: bool = Field(
        False, description="Keep each step's completions and rewards as Parquet, and send them to W&B if set."
    )
