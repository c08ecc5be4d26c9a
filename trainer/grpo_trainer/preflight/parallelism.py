"""Whether vLLM can split the model as asked, and be handed its weights."""

import math

from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.preflight.shape import Shape, number_bytes
from grpo_trainer.preflight.verdicts import GIB, error, passed, size


def splits(shape: Shape, gpus: int) -> bool:
    """Whether vLLM can split the model's attention heads over so many GPUs.

    With more GPUs than key-value heads, vLLM gives each head to several.
    """
    return shape.heads % gpus == 0 and (shape.kv_heads % gpus == 0 or gpus % shape.kv_heads == 0)


def served_bytes(spec: GRPORunSpec, shape: Shape) -> int:
    """The size of the weights that the trainer writes for vLLM. Adapters may lie beside them, in float32."""
    adapters = shape.adapter_parameters(lora) if (lora := spec.training.lora) else 0
    return shape.parameters * number_bytes(spec) + 4 * adapters


def check_parallelism(spec: GRPORunSpec, shape: Shape) -> list[Check]:
    if spec.engine == "Transformers":
        return []
    found, parallel = [], spec.rollout.tensor_parallel
    heads = f"the model's {shape.heads} attention heads and {shape.kv_heads} key-value heads"
    if not splits(shape, parallel):
        gpus = spec.vllm_devices
        fitting = " or ".join(str(n) for n in range(1, gpus + 1) if gpus % n == 0 and splits(shape, n))
        message = f"spec.rollout.tensorParallel: {parallel} GPUs cannot share {heads}. Set it to {fitting}."
        found.append(error("parallelism", "InvalidSpec", message))
    weights, room = served_bytes(spec, shape), spec.sidecar_weights_bytes
    carried = "" if spec.engine == "Colocated" else f" The weights that go to vLLM take {size(weights)}."
    if spec.rollout.sidecar.weights_size and weights > room:
        least = math.ceil(weights * 1.05 / GIB)
        fix = f"Set spec.rollout.sidecar.weightsSize to {least}Gi or more, or remove it."
        message = (
            f"The weights take {size(weights)}, but the volume that carries them to vLLM has {size(room)}."
        )
        found.append(error("parallelism", "InvalidSpec", f"{message} {fix}"))
    return found or [passed("parallelism", f"A tensor parallelism of {parallel} suits {heads}.{carried}")]
