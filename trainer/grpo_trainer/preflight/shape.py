"""The sizes of a model and of its numbers, from which memory and disk are estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kubernetes.utils.quantity import parse_quantity

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.run_spec import RunSpec
from grpo_api.training import Lora


@dataclass(frozen=True)
class LinearAttention:
    """The layers of a hybrid model that keep a state, with the heads of their values."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    """Of the feed-forward part that one token passes through."""
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    linear_layers: Mapping[str, int] = field(default_factory=dict)
    """Inputs plus outputs of each, by name, without the head."""
    context_heads: int = 1
    """What `contextParallel` must divide. It is 1 for a model that cannot be split."""
    largest_layer: int = 0
    """Its parameters, or 0 if they are not known."""
    is_tied: bool = False
    """Whether the head is the embedding."""
    experts: int = 0
    chosen_experts: int = 0
    """For each token."""
    linear_attention: LinearAttention | None = None
    expert_adapters: Mapping[str, int] = field(default_factory=dict)
    """What adapters of rank 1 on the experts of all layers hold, by the name that asks for them."""

    def adapter_parameters(self, lora: Lora) -> int:
        sizes = {**self.linear_layers, **self.expert_adapters}
        return lora.rank * sum(size for name, size in sizes.items() if is_target(name, lora))

    def trained_parameters(self, spec: LanguageRunSpec) -> int:
        return self.adapter_parameters(lora) if (lora := spec.training.lora) else self.parameters


def is_target(module: str, lora: Lora) -> bool:
    targets = lora.target_modules or ["all-linear"]
    return any(target == "all-linear" or f".{module}".endswith(f".{target}") for target in targets)


def number_bytes(spec: RunSpec) -> int:
    """Returns the size of one number in the run's dtype."""
    return 4 if spec.dtype == "float32" else 2


def optimiser_bytes(spec: LanguageRunSpec) -> int:
    """Returns the optimiser's state per trained parameter. One other than Adam is taken to need little."""
    name = spec.trainer_args.optim or "adamw"
    if "8bit" in name or "4bit" in name:
        return 2 if "8bit" in name else 1
    return 8 if name.startswith(("adamw", "stable_adamw")) else 0


def quantity_bytes(quantity: str | int) -> int:
    """Converts a Kubernetes quantity, such as 80Gi, to bytes."""
    return int(parse_quantity(quantity))


def pod_bytes(spec: RunSpec) -> int | None:
    """Returns the limit on a trainer pod's memory, if it has one."""
    resources = spec.workers.resources
    return quantity_bytes(resources.limits["memory"]) if resources and "memory" in resources.limits else None
