"""Benchmarks as a manifest gives them, each with the text of its refusal, or None if it is valid.

The same table checks the Python rules and the CEL rules of a real API server.
"""

_CUSTOM = {"name": "custom", "path": "/data/held-out.jsonl", "reward": {"name": "accuracy"}}

_ROOMS = {"mix": [{"name": "sokoban"}]}
CASES = [
    ({"name": "environment", "environment": _ROOMS, "path": "a.jsonl"}, "takes no path"),
    ({"name": "math_500", "environment": _ROOMS}, "goes with the name environment"),
    ({"name": "math_500", "split": "test"}, "no other takes split"),
    ({"name": "environment", "environment": _ROOMS, "completionsPath": "a.jsonl"}, "episodes are played"),
    *(({"name": name}, None) for name in ("math_500", "aime24", "aime25", "gpqa", "lcb", "lcb_v4")),
    ({"name": "math_500", "alias": "math-50", "path": "/data/math.jsonl", "limit": 50, "samples": 2}, None),
    ({"name": "gpqa", "gpus": 2, "resources": {"requests": {"cpu": 4, "memory": "32Gi"}}}, None),
    ({"name": "aime24", "systemPrompt": "", "chatTemplateArgs": {"enable_thinking": False}}, None),
    ({"name": "aime25", "completionsPath": "/data/answers-{step}.jsonl"}, None),
    (_CUSTOM, None),
    ({**_CUSTOM, "promptColumn": "question", "reward": {"name": "binary_code", "column": "tests"}}, None),
    ({"name": "custom", "reward": {"name": "accuracy"}}, "a custom benchmark needs path"),
    ({"name": "custom", "path": "/data/held-out.jsonl"}, "a custom benchmark needs reward"),
    (_CUSTOM | {"reward": {"name": "end_state"}}, "end_state grades episodes"),
    ({"name": "math_500", "reward": {"name": "accuracy"}}, "belong to a custom benchmark"),
    ({"name": "gpqa", "promptColumn": "question"}, "belong to a custom benchmark"),
    *(({"name": "lcb", "release": name}, None) for name in ("release_v6", "release_latest", "v6", "v1_v3")),
    ({"name": "lcb_v4", "release": "v5"}, "release belongs to the benchmark lcb"),
    ({"name": "lcb", "release": "v5_v4"}, "from the earlier to the later"),
    ({"name": "lcb", "release": "v4_v4"}, "from the earlier to the later"),
    ({"name": "lcb", "startDate": "2024-08-01", "endDate": "2024-08-01"}, None),
    ({"name": "lcb_v4", "endDate": "2024-08-31"}, None),
    ({"name": "aime24", "startDate": "2024-08-01"}, "belong to lcb and lcb_v4"),
    ({"name": "lcb", "startDate": "2024-08-02", "endDate": "2024-08-01"}, "must not be before startDate"),
    ({"name": "aime24", "temperature": 0}, None),
    ({"name": "aime24", "temperature": 0, "samples": 1}, None),
    ({"name": "aime24", "temperature": 0, "samples": 2}, "all samples are the same"),
]
