"""Changes to the layout of a suspended run, for Python and for the API server."""

from support.runs import manifest, merged, retriever_manifest, sft_manifest


def layout(nodes, gpus, size, passes, **training):
    batch = {"perDeviceBatchSize": size, "gradientAccumulationSteps": passes}
    return {"workers": {"nodes": nodes, "gpus": gpus}, "training": batch | training}


FIRST = layout(2, 4, 4, 6)
_FSDP, _ZERO = {"training": {"sharding": "FSDP2"}}, {"training": {"sharding": "ZeRO3"}}
_EPISODES = merged(layout(2, 4, 4, 1), {"workflow": {"name": "custom", "function": "own:play"}})
_GENERATION = {"trainerArgs": {"steps_per_generation": 12}}
_KINDS = {"GRPORun": manifest, "SFTRun": sft_manifest, "RetrieverRun": retriever_manifest}

# The kind, what the run has beside FIRST, the change, and then the words of Python and of the API server.
RESIZES = [
    ("GRPORun", {}, layout(1, 4, 4, 12), None, None),
    ("GRPORun", {}, layout(3, 8, 8, 1), None, None),
    ("GRPORun", {}, layout(2, 4, 2, 12), None, None),
    ("GRPORun", _FSDP, layout(4, 4, 4, 3, nodesPerReplica=2, contextParallel=2), None, None),
    ("GRPORun", _EPISODES, layout(5, 1, 4, 1), None, None),
    ("GRPORun", _GENERATION, layout(4, 4, 2, 6), None, None),
    ("SFTRun", _FSDP, layout(1, 1, 8, 24), None, None),
    (
        "GRPORun",
        {},
        layout(8, 4, 4, 6),
        "is 192; with 32 ranks, set perDeviceBatchSize to 3 and gradientAccumulationSteps to 2",
        "must stay the same",
    ),
    ("SFTRun", {}, layout(5, 4, 4, 6), "20 ranks cannot share that; .* 12 or 16 or 24", "must stay the same"),
    (
        "GRPORun",
        _GENERATION,
        layout(4, 4, 4, 3),
        "steps_per_generation; with 16 ranks, set perDeviceBatchSize to 2 and gradientAccumulationSteps to 6",
        "steps_per_generation",
    ),
    ("GRPORun", {}, layout(8, 0, 4, 6), "to or from 0.* back to 4", "to or from 0"),
    ("GRPORun", {}, layout(1, 4, 4, 12, seed=1), "spec.training: cannot change", "spec.training: "),
    ("SFTRun", {}, layout(1, 4, 4, 12, warmupSteps=1), "spec.training: cannot change", "spec.training: "),
    ("GRPORun", _ZERO, layout(1, 8, 4, 6), "spec.workers.nodes: ZeRO's .* back to 2", "but not ZeRO"),
    ("SFTRun", _ZERO, layout(2, 4, 2, 12), "perDeviceBatchSize: ZeRO's .* back to 4", "but not ZeRO"),
    ("RetrieverRun", {}, layout(1, 8, 4, 6), "a RetrieverRun keeps its layout", "spec.workers.nodes: "),
]


def before_and_after(kind, rest, change):
    before = merged(_KINDS[kind](name="tiny"), {"spec": merged(FIRST, rest)})
    return before, merged(before, {"spec": change})
