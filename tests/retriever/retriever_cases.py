"""RetrieverRuns, each with the field that is refused and a part of the reason, or None if it is valid."""

from support.runs import retriever_manifest

BY_READER = {"feedback": {"source": "Reader"}}
URL = {"model": "m", "url": "https://reader/v1"}
ON_THE_HUB = {"name": "org/data", "path": None}

_CHANGES = [
    ({}, None, None),
    (
        {"model": {"name": None, "fromRun": {"name": "first"}}, "algorithm": {"lambda": 1, "streams": 3}},
        None,
        None,
    ),
    (BY_READER | {"reader": URL | {"secretName": "key"}}, None, None),
    (
        {
            "dataset": ON_THE_HUB,
            "retrieval": {"positions": {"scheme": "Random", "span": 50}},
            "reader": {"model": "m", "sidecar": {"gpus": 1}},
            "benchmarks": [{"name": "answer_em", "split": "test"}],
        },
        None,
        None,
    ),
    (BY_READER, "spec.reader", "need one"),
    ({"benchmarks": [{"name": "answer_f1", "path": "a.json"}]}, "spec.reader", "need one"),
    ({"reader": URL}, "spec.reader", "nothing asks"),
    (BY_READER | {"reader": URL | {"sidecar": {}}}, "spec.reader.sidecar", "no sidecar is started"),
    (BY_READER | {"reader": {"model": "m", "secretName": "key"}}, "spec.reader.secretName", "needs none"),
    (BY_READER | {"reader": URL | {"url": "https://me:key@reader"}}, "spec.reader.url", ""),
    (
        {"feedback": {"source": "Reader", "penalizeExtraPicks": True}, "reader": URL},
        "spec.feedback.penalizeExtraPicks",
        "only feedback from gold",
    ),
    ({"algorithm": {"streams": 4}}, "spec.algorithm.streams", "must divide"),
    (
        {"retrieval": {"positions": {"span": 9}}},
        "spec.retrieval.positions.scheme",
        "belong to the scheme Random",
    ),
    ({"retrieval": {"positions": {"stride": 9}}}, "spec.retrieval.positions.stride", "Relative"),
    ({"benchmarks": [{"name": "fact_em"}]}, "spec.benchmarks[0]", "exactly one of path"),
    (
        {"benchmarks": [{"name": "fact_em", "split": "test"}]},
        "spec.benchmarks",
        "needs a data set on the Hub",
    ),
    ({"benchmarks": [{"name": "math_500", "path": "a.json"}]}, "spec.benchmarks[0].name", "fact_f1"),
    ({"evaluation": {"gpus": 2}}, "spec.evaluation.gpus", "one GPU at most"),
    ({"logging": {"completions": True}}, "spec.logging.completions", "generates no"),
    (
        {"model": {"name": None, "fromRun": {"name": "a", "kind": "SFTRun"}}},
        "spec.model.fromRun.kind",
        "RetrieverRun",
    ),
    ({"workers": {"env": [{"name": "READER_API_KEY", "value": "x"}]}}, "spec.workers.env[0].value", "Secret"),
    ({"model": {"chatTemplate": "x"}}, "spec.model.chatTemplate", "unknown field"),
    ({"dataset": {"systemPrompt": "x"}}, "spec.dataset.systemPrompt", "unknown field"),
    ({"training": {"sharding": "ZeRO3"}}, "spec.training.sharding", "unknown field"),
    ({"sandbox": {}}, "spec.sandbox", "unknown field"),
]
CASES = [(retriever_manifest(**changes), field, reason) for changes, field, reason in _CHANGES]
