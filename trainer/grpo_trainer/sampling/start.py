"""Starts the engine that a run's spec asks for."""

from collections.abc import Callable

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Engine
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.sampling.colocated import ColocatedEngine
from grpo_trainer.sampling.in_process import InProcessEngine
from grpo_trainer.sampling.policy import Policy
from grpo_trainer.sampling.sidecar import SidecarEngine
from grpo_trainer.storage.weights import is_untied

__all__ = ["Policy", "start_engine"]


def start_engine(
    spec: GRPORunSpec, policy: Policy, pod: Pod, ranks: Ranks, on_token: Callable[[], None]
) -> Engine:
    """Starts the run's engine. Every rank calls this.

    `on_token` is called as tokens are made, in the thread that pumps. It may raise Abandoned, and leaving the
    sampler's context then leaves the engine ready for another.
    """
    if spec.engine != "Transformers" and is_untied(policy.model):
        raise RunFailure(
            "InvalidSpec",
            "spec.training.lora.targetModules names the embedding, which this model ties to its head. "
            "vLLM would add the adapter to both, and sample from another model. Leave the embedding out, "
            "or set spec.rollout.engine to Transformers.",
        )
    if spec.engine == "Sidecar":
        assert pod.sidecar_port is not None, "a pod with a sidecar is told its port"
        weights_dir = pod.weights_dir if pod.local_rank == 0 else None
        return SidecarEngine(spec, policy, ranks, on_token, port=pod.sidecar_port, weights_dir=weights_dir)
    try:
        if spec.engine == "Colocated":
            return ColocatedEngine(spec, policy, ranks, on_token)
        return InProcessEngine(spec, policy, on_token)
    except RunFailure:
        raise
    except (ValueError, TypeError, ImportError, NotImplementedError) as error:
        advice = ""
        if isinstance(error, ModuleNotFoundError) and error.name == "vllm":
            advice = ". Use the GPU image, or set spec.rollout.engine to Transformers."
        raise RunFailure(
            "InvalidSpec", f"The {spec.engine} engine cannot be set up: {error}{advice}"
        ) from error
