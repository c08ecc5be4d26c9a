"""Objects with FSDP2, the field that is refused, and a part of the message."""

from support.runs import manifest, sft_manifest


def _fsdp(make, nodes=4, training=None, **spec):
    return make(
        workers={"nodes": nodes, "gpus": 2}, training={"sharding": "FSDP2", **(training or {})}, **spec
    )


CASES = [
    case
    for make in (manifest, sft_manifest)
    for case in (
        (_fsdp(make, training={"nodesPerReplica": 2, "offload": "OptimizerAndParameters"}), None, None),
        (_fsdp(make, training={"lora": {}}, trainerArgs={"optim": "sgd"}), None, None),
        (_fsdp(make, training={"nodesPerReplica": 3}), "spec.training.nodesPerReplica", "must divide"),
        (_fsdp(make, 1, {"nodesPerReplica": 2}), "spec.training.nodesPerReplica", "must divide"),
        (_fsdp(make, training={"offload": "Optimizer"}), "spec.training.offload", "OptimizerAndParameters"),
        (_fsdp(make, model={"dtype": "float16"}), "spec.model.dtype", "use bfloat16"),
        (_fsdp(make, trainerArgs={"optim": "adamw_8bit"}), "spec.trainerArgs.optim", "one of adamw_torch"),
        (
            _fsdp(make, training={"sharding": "ZeRO3", "nodesPerReplica": 2}),
            "spec.training.nodesPerReplica",
            "without sharding FSDP2",
        ),
    )
]
