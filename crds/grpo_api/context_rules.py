"""The rules on `training.contextParallel` that need no model. Preflight has the others."""

from typing import Any

from grpo_api.base import Rule
from grpo_api.divisors import divisors

_FIELD = "training.contextParallel"
_IS_OFF = "self.training.contextParallel == 1"


def _with_divisors(spec: Any, _: str) -> str:
    ranks = spec.workers.world_size
    fitting = " or ".join(str(n) for n in divisors(ranks) if n <= 256)
    return f"must divide the {ranks} ranks (nodes x GPUs); set it to {fitting}"


CONTEXT_RULES = (
    Rule[Any](
        cel="(self.workers.nodes * (self.workers.gpus > 0 ? self.workers.gpus : 1))"
        " % self.training.contextParallel == 0",
        is_broken=lambda spec: spec.workers.world_size % spec.training.context_parallel != 0,
        message="must divide the ranks (nodes x GPUs); `grpo validate` names values that work",
        field=_FIELD,
        explain=_with_divisors,
    ),
    Rule[Any](
        cel=f"{_IS_OFF} || !has(self.trainerArgs.neftune_noise_alpha)",
        is_broken=lambda spec: (
            spec.training.context_parallel > 1 and spec.trainer_args.neftune_noise_alpha is not None
        ),
        message="NEFTune scales its noise by the tokens on a rank, which splitting changes; set this to 1, "
        "or remove trainerArgs.neftune_noise_alpha",
        field=_FIELD,
    ),
)


def needs_packing(has_episodes: str) -> Rule[Any]:
    """For a GRPORun. The argument is CEL."""
    return Rule[Any](
        cel=f"{_IS_OFF} || (self.update.packed"
        " && (!has(self.trainerArgs.top_entropy_quantile) || self.trainerArgs.top_entropy_quantile == 1.0)"
        f" && ({has_episodes}"
        " || ((!has(self.trainerArgs.entropy_coef) || self.trainerArgs.entropy_coef == 0.0)"
        " && (!has(self.trainerArgs.use_adaptive_entropy) || !self.trainerArgs.use_adaptive_entropy))))",
        is_broken=lambda spec: spec.training.context_parallel > 1 and not spec.packs_updates,
        message="only packed micro-batches can be split; set this to 1, or remove whichever turns packing "
        "off: update.packed false, top_entropy_quantile, or an entropy bonus for single answers",
        field=_FIELD,
    )
