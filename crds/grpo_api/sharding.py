"""The rules on FSDP2 that reach beyond `training`."""

from typing import Protocol

from grpo_api.base import Rule, Rules
from grpo_api.divisors import divisors
from grpo_api.envelope import Workers
from grpo_api.sft_args import SFTArgs
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Model, Training

# They treat each number by itself, with PyTorch's own operators. Others need whole matrices or plain tensors.
FSDP_OPTIMIZERS = ["adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop"]


class _Spec(Protocol):
    model: Model
    training: Training
    workers: Workers
    trainer_args: TrainerArgs | SFTArgs


def _with_divisors(spec: _Spec, message: str) -> str:
    return f"{message}; use one of {divisors(spec.workers.nodes)}"


FSDP_RULES: Rules = (
    Rule[_Spec](
        cel="!has(self.training.nodesPerReplica) || self.workers.nodes % self.training.nodesPerReplica == 0",
        is_broken=lambda spec: spec.workers.nodes % (spec.training.nodes_per_replica or 1) != 0,
        message="must divide workers.nodes",
        field="training.nodesPerReplica",
        explain=_with_divisors,
    ),
    Rule[_Spec](
        cel="self.training.sharding != 'FSDP2' || !has(self.model.dtype) || self.model.dtype != 'float16'",
        is_broken=lambda spec: spec.training.sharding == "FSDP2" and spec.model.dtype == "float16",
        message="FSDP2 does not scale the loss, as float16 needs; use bfloat16, or training.sharding ZeRO3",
        field="model.dtype",
    ),
    Rule[_Spec](
        cel="self.training.sharding != 'FSDP2' || !has(self.trainerArgs.optim)"
        f" || self.trainerArgs.optim in {FSDP_OPTIMIZERS}",
        is_broken=lambda spec: (
            spec.training.sharding == "FSDP2" and spec.trainer_args.optim not in (None, *FSDP_OPTIMIZERS)
        ),
        message=f"cannot update FSDP2's shards; use one of {', '.join(FSDP_OPTIMIZERS)}",
        field="trainerArgs.optim",
    ),
)
