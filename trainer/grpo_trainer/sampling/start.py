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
from grpo_trainer.sampling.pool import PoolDelivery
from grpo_trainer.sampling.served import ServedEngine
from grpo_trainer.sampling.sidecar import SidecarDelivery
from grpo_trainer.storage.weights import is_untied

__all__ = ["Policy", "start_engine"]


def start_engine(
    spec: GRPORunSpec,
    policy: Policy,
    pod: Pod,
    ranks: Ranks,
    on_token: Callable[[], None],
    on_wait: Callable[[str | None], None],
) -> Engine:
    """Starts the run's engine. Every rank calls this.

    `on_token` is called as tokens are made, in the thread that pumps. It may raise Abandoned, and leaving the
    sampler's context then leaves the engine ready for another. `on_wait` hears why no server is left.
    """
    if spec.engine != "Transformers" and is_untied(policy.model):
        raise RunFailure(
            "InvalidSpec",
            "spec.training.lora.targetModules names the embedding, which this model ties to its head. "
            "vLLM would add the adapter to both, and sample from another model. Leave the embedding out, "
            "or set spec.rollout.engine to Transformers.",
        )
    if spec.engine in ("Sidecar", "Pool"):
        delivery = (SidecarDelivery if spec.has_sidecar else PoolDelivery)(spec, policy, pod)
        ranks.wait()
        return ServedEngine(spec, policy, ranks, delivery, on_token, on_wait)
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
