"""Cases for `training.contextParallel`, in the form of spec_cases.py."""

from episodes.episode_cases import PLAYS
from support.runs import manifest, merged, sft_manifest

FIELD = "spec.training.contextParallel"
_FOR_EPISODES = {"entropy_coef": 0.1, "router_aux_loss_coef": 0.01}


def split(size, nodes=1, gpus=2, **rest):
    return merged({"workers": {"nodes": nodes, "gpus": gpus}, "training": {"contextParallel": size}}, rest)


_OF_GRPO = [
    (split(2), None, None),
    (split(4, nodes=2), None, None),
    (split(2, nodes=2, gpus=0), None, None),
    (split(4, gpus=6), FIELD, "must divide the"),
    (split(2, gpus=0), FIELD, "must divide the"),
    (split(2, update={"packed": False}), FIELD, "only packed micro-batches"),
    (split(2, trainerArgs={"top_entropy_quantile": 0.2}), FIELD, "only packed micro-batches"),
    (split(2, trainerArgs={"entropy_coef": 0.1}), FIELD, "only packed micro-batches"),
    (split(2, trainerArgs={"use_adaptive_entropy": True}), FIELD, "only packed micro-batches"),
    (split(2, trainerArgs={"top_entropy_quantile": 1.0, "entropy_coef": 0.0}), None, None),
    (PLAYS | split(2, training=PLAYS["training"], trainerArgs=_FOR_EPISODES), None, None),
    (split(2, trainerArgs={"neftune_noise_alpha": 5.0}), FIELD, "NEFTune"),
]
CASES = [
    *((manifest(**spec), *verdict) for spec, *verdict in _OF_GRPO),
    (sft_manifest(**split(2)), None, None),
    (sft_manifest(**split(3)), FIELD, "must divide the"),
]
