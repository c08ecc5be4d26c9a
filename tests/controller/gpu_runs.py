"""A run for each way in which a pod can need a GPU."""

import pytest

from grpo_api.validation import parse_run
from support.runs import UID, make_run, merged, retriever_manifest, sft_manifest

HUB = {"repo": "org/model", "secretName": "hf"}
EVERYTHING = {"rewards": [{"name": "code"}], "hub": HUB, "benchmarks": [{"name": "lcb_v4"}]}


def placed(document):
    return parse_run(merged(document, {"metadata": {"namespace": "team", "uid": UID}}), "test")


GPU_RUNS = {
    "grpo": make_run(**EVERYTHING, workers={"nodes": 2, "gpus": 2}),
    "only the benchmark has a GPU": make_run(**EVERYTHING, evaluation={"gpus": 1}),
    "only the sidecar has a GPU": make_run(**EVERYTHING, rollout={"engine": "Sidecar", "gpus": 1}),
    "only the pool has a GPU": make_run(
        **EVERYTHING, rollout={"engine": "Pool", "pool": {"replicas": 2, "gpus": 1}}
    ),
    "sft": placed(sft_manifest(hub=HUB, workers={"gpus": 1}, preflight=None)),
    "only the reader has a GPU": placed(
        retriever_manifest(
            reader={"model": "org/reader", "sidecar": {"gpus": 1}},
            benchmarks=[{"name": "answer_em", "path": "dev.json"}],
        )
    ),
}
every_run = pytest.mark.parametrize("run", GPU_RUNS.values(), ids=GPU_RUNS)
