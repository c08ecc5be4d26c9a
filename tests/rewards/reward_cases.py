"""Rewards as a manifest gives them, each with the text of its refusal, or None if it is valid.

The same table checks the Python rules and the CEL rules of a real API server.
"""

# A value of each parameter, a reward that reads it, and one that does not.
_PARAMETERS = [
    ("column", "answer", "accuracy", "format"),
    ("timeoutSeconds", 2.5, "binary_code", "tag_count"),
    ("pattern", r"\d+", "format", "accuracy"),
    ("minValueWrong", 0, "cosine", "length"),
    ("maxValueWrong", -0.5, "cosine", "length"),
    ("minValueCorrect", 0.5, "cosine", "length"),
    ("maxValueCorrect", 1, "cosine", "length"),
    ("maxCharacters", 4000, "cosine", "soft_overlong_punishment"),
    ("ngramSize", 4, "repetition_penalty", "cosine"),
    ("maxPenalty", -0.5, "repetition_penalty", "cosine"),
    ("maxTokens", 4096, "soft_overlong_punishment", "cosine"),
    ("rampTokens", 0, "soft_overlong_punishment", "length"),
    ("language", "cpp", "code_format", "ioi_code"),
    ("memoryMib", 256, "ioi_code", "accuracy"),
    ("comparison", "Tokens", "code", "cf_code"),
    ("floatTolerance", 1e-6, "binary_code", "accuracy"),
    ("scoringMode", "partial", "cf_code", "code"),
    ("testsPath", "/data/tests", "ioi_code", "code"),
    ("function", "my_rewards:brevity", "custom", "accuracy"),
]

_JUDGE = {"name": "judge", "url": "https://judge.example/v1", "model": "m", "rubric": "Be kind."}
_OF_JUDGE = {"secretName": "judge", "maxConcurrent": 4, "maxCompletionTokens": 9, "requestArgs": {"seed": 1}}

CASES = [
    (_JUDGE, None),
    (_JUDGE | _OF_JUDGE | {"column": "answer", "timeoutSeconds": 600}, None),
    *(
        (
            {key: value for key, value in _JUDGE.items() if key != absent},
            "a judge needs url, model and rubric",
        )
        for absent in ("url", "model", "rubric")
    ),
    *(
        ({"name": "accuracy", key: value}, "are parameters of judge only")
        for key, value in (_JUDGE | _OF_JUDGE).items()
        if key != "name"
    ),
    ({"name": "accuracy"}, None),
    ({"name": "accuracy", "session": "New"}, "session is a parameter of end_state only"),
    ({"name": "format", "weight": -0.5, "alias": "tags"}, None),
    *(({"name": owner, key: value}, None) for key, value, owner, _ in _PARAMETERS),
    *(({"name": other, key: value}, f"{key} is a parameter of") for key, value, _, other in _PARAMETERS),
    ({"name": "custom", "function": "pkg.rewards:judge.score", "configMap": "my-rewards"}, None),
    ({"name": "accuracy", "configMap": "my-rewards"}, "configMap is a parameter of custom only"),
    ({"name": "custom", "function": "a:b", "input": "Text", "column": "gold", "timeoutSeconds": 600}, None),
    ({"name": "accuracy", "input": "Text"}, "input is a parameter of custom only"),
    ({"name": "code", "timeoutSeconds": 60}, None),
    ({"name": "code", "timeoutSeconds": 60.5}, "of a built-in reward must not exceed 60"),
    ({"name": "custom"}, "a custom reward needs function"),
    ({"name": "soft_overlong_punishment", "maxTokens": 100, "rampTokens": 100}, None),
    (
        {"name": "soft_overlong_punishment", "maxTokens": 100, "rampTokens": 101},
        "rampTokens must not exceed maxTokens",
    ),
]
