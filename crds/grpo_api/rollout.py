"""The part of a spec that says how completions are sampled."""

from typing import Annotated, Literal

from pydantic import Field

from grpo_api.base import ApiModel, ShortText
from grpo_api.pods import ContainerOptions, PodOptions, Size

Engine = Literal["Sidecar", "Pool", "Colocated", "Transformers"]


class Sidecar(ContainerOptions):
    """The vLLM container. It also gets the trainer's image, `env`, `envFrom` and `volumeMounts`."""

    args: list[Annotated[str, Field(max_length=4096)]] | None = Field(
        None, max_length=64, description="More arguments for `vllm serve`."
    )
    weights_size: Size | None = Field(
        None,
        description="Size of the volume that carries new weights to vLLM; it holds one copy of the model. "
        "Defaults to what preflight measures. Without preflight it has no limit, and the pod requests 32Gi "
        "for it with GPUs and 2Gi without.",
    )
    weights_medium: Literal["Memory", "Disk"] = Field(
        "Memory", description="Where that volume lives. Its size is added to the trainer's request."
    )
    timeout_seconds: int = Field(
        7200, ge=1, le=86400, description="Longest wait for vLLM to start, load weights or finish a request."
    )


class Pool(PodOptions):
    """vLLM servers in pods of their own. They get the model from the trainer, and need no volume. Unless set
    here, the image and its pull settings, labels, tolerations, security contexts, and priority and runtime
    classes are those of `workers`."""

    replicas: int = Field(ge=1, le=256, description="Servers. It can change while the run trains.")
    gpus: int | None = Field(
        None, ge=0, le=72, description="GPUs of each server. Defaults to 1 if the trainer has GPUs, else 0."
    )
    gpu_resource_name: ShortText | None = Field(
        None, description="The resource that its GPUs are requested as. Defaults to that of `workers`."
    )
    gpu_memory: Size | None = Field(
        None,
        description="Memory of one of its GPUs, for preflight. Without it the estimate is held against the "
        "trainer's, and can only warn.",
    )
    args: list[Annotated[str, Field(max_length=4096)]] | None = Field(
        None, max_length=64, description="More arguments for `vllm serve`."
    )
    timeout_seconds: int = Field(
        7200,
        ge=1,
        le=86400,
        description="Longest wait for a server to load weights or finish a request. A change applies "
        "from the next attempt.",
    )


POOL_PLACEMENT = frozenset({"replicas", "node_selector", "affinity", "tolerations", "priority_class_name"})
"""The fields of a pool that say only how many servers run, and where. No trainer and no check reads them."""


class Rollout(ApiModel):
    """How completions are generated."""

    engine: Engine | None = Field(
        None,
        description="Sidecar: vLLM on GPUs of its own in each pod. Pool: vLLM in pods of its own. "
        "Colocated: vLLM on the trainer's GPUs. Transformers: the trainer's model. Defaults to Sidecar with "
        "GPUs and Transformers without.",
    )
    gpus: int | None = Field(
        None, ge=0, le=72, description="GPUs of each sidecar. Defaults to 1 if the trainer has GPUs, else 0."
    )
    tensor_parallel: int = Field(
        1,
        ge=1,
        le=72,
        description="GPUs that share one vLLM copy of the model; it must divide the attention heads. "
        "Further GPUs hold further copies.",
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="Share of a GPU for vLLM. Defaults to 0.9, or 0.3 when Colocated."
    )
    max_completion_tokens: int = Field(1024, ge=1, le=2**20, description="Longest completion.")
    temperature: float = Field(1.0, ge=0.01, le=2, description="Sampling temperature.")
    top_p: float = Field(1.0, gt=0, le=1, description="Nucleus sampling. 1 is off.")
    top_k: int = Field(0, ge=0, le=2**20, description="Sample among this many tokens. 0 is off.")
    min_p: float = Field(0.0, ge=0, le=1, description="Least probability, relative to the likeliest token.")
    repetition_penalty: float = Field(1.0, gt=0, le=2, description="Penalty on repeated tokens. 1 is off.")
    max_logprob_gap: float | None = Field(
        None,
        gt=0,
        le=100,
        description="The run fails if, in an attempt's first batch, vLLM's log-probabilities differ from the "
        "trainer's by more than this a token. Defaults to what the rounding of `model.dtype` can explain.",
    )
    overlap: bool = Field(
        False,
        description="Sidecars or a pool go on generating during the update, and the trainer takes groups as "
        "they finish. The loss corrects for the older weights.",
    )
    max_staleness: int | None = Field(
        None,
        ge=1,
        le=64,
        description="With `overlap`: by how many batches' updates the weights that sampled a token may be "
        "behind those that train on it. Defaults to 1.",
    )
    sidecar: Sidecar = Field(Sidecar(), description="The vLLM container of the Sidecar engine.")
    pool: Pool | None = Field(
        None, description="The servers of the Pool engine. Changes apply while the run trains."
    )
