"""Specs with environments and workflows, for the table that checks both Python and the API server."""

from support.runs import manifest, sft_manifest

_CUBE = {"mix": [{"name": "rubiks_cube"}]}
PLAYS = {"dataset": None, "rewards": None, "environment": _CUBE, "training": {"maxSteps": 5}}
FLOW = {"workflow": {"name": "multi_turn"}}
_VERIFIERS = {"name": "verifiers", "taskset": {"id": "gsm8k"}}
TASK_SET = {"workflow": _VERIFIERS, "dataset": None, "rewards": None}
TOOLS = {"tools": [{"name": "python"}]}
_SERVER = {"name": "mcp", "url": "http://search:8000/mcp"}
_COUNTDOWN = {"name": "reasoning_gym", "id": "countdown"}
_WORDLE = {"name": "openenv", "url": "http://wordle:8000"}
_OWN = {"name": "custom", "function": "mine:flow"}
_END = {"name": "end_state"}
_ON_HUB = {"dataset": {"path": None, "name": "org/data"}}


def _plays(**changes):
    return PLAYS | changes


def _game(**game):
    return _plays(environment={"mix": [game]})


_CHANGES = [
    (PLAYS, None, None),
    (_plays(workers={"gpus": 7}, algorithm={"generations": 5}), None, None),
    ({"dataset": None}, "spec.dataset", "is required"),
    ({"rewards": None}, "spec.rewards", "at least 1"),
    (_plays(rewards=[{"name": "format"}]), "spec.environment", "its own puzzles"),
    (_plays(training={}), "spec.training.maxSteps", "never runs out"),
    (
        _plays(training={"maxSteps": 5, "gradientAccumulationSteps": 2}),
        "spec.training.gradientAcc",
        "episodes.groups",
    ),
    (_plays(algorithm={"scaleRewards": "none"}), "spec.algorithm.scaleRewards", "episodes.advantages"),
    (_plays(trainerArgs={"steps_per_generation": 2}), "spec.trainerArgs", "episodes take none of"),
    (
        _plays(workers={"gpus": 2}, rollout={"engine": "Colocated", "tensorParallel": 2}),
        "spec.rollout.tensorParallel",
        "their own pace",
    ),
    (_game(name="sokoban", scrambleDepth=2), "spec.environment.mix[0].scrambleDepth", "of rubiks_cube only"),
    (_game(name="sokoban", boxes=3), "spec.environment.mix[0].size", "4 more than its boxes"),
    (_game(name="gymnasium"), "spec.environment.mix[0].id", "needs id"),
    (_game(name="reasoning_gym"), "spec.environment.mix[0].id", "needs id"),
    (_game(**_COUNTDOWN, maxActions=2), "spec.environment.mix[0].id", "no maxActions"),
    (_game(**_COUNTDOWN, options={"max_numbers": 4}) | {"sandbox": {"replicas": 1}}, None, None),
    (_plays(environment={"mix": [_COUNTDOWN, _COUNTDOWN | {"id": "maze"}]}), None, None),
    (_plays(environment={"mix": [_COUNTDOWN] * 2}), "spec.environment.mix", "same name"),
    (
        {"benchmarks": [{"name": "environment", "environment": {"mix": [_COUNTDOWN]}}]}
        | {"sandbox": {"replicas": 1}},
        None,
        None,
    ),
    (_game(name="openenv"), "spec.environment.mix[0].url", "needs url"),
    (_game(name="sokoban", actionFields=["move"]), "spec.environment.mix[0].url", "no other takes"),
    (_game(**_WORDLE, secretName="key", observationFields=["board"], successReward=2), None, None),
    (_game(**_WORDLE | {"url": "http://me:pass@wordle"}), "spec.environment.mix[0].url", ""),
    (_game(**_WORDLE) | {"sandbox": {"replicas": 1}}, "spec.sandbox", "runs code"),
    (_game(name="custom"), "spec.environment.mix[0].factory", "needs factory"),
    (_game(name="custom", factory="mine:Maze", options={"doors": [1, 2]}, configMap="mine"), None, None),
    (_plays(environment={"mix": [{"name": "sokoban"}] * 2}), "spec.environment.mix", "same name"),
    (TOOLS | {"episodes": {"groups": 3}, "toolUse": {"maxTurns": 2}, "sandbox": {"replicas": 1}}, None, None),
    (TOOLS | {"benchmarks": [{"name": "workflow", "path": "a.jsonl"}]}, None, None),
    ({"tools": [_SERVER | {"secretName": "key", "only": ["a"]}, _OWN | {"configMap": "mine"}]}, None, None),
    ({"tools": []}, "spec.tools", "at least 1"),
    (
        TOOLS | {"rewards": [_END | {"session": "Same", "timeoutSeconds": 900, "column": "checks"}]},
        None,
        None,
    ),
    ({"workflow": _OWN, "rewards": [_END], "sandbox": {"replicas": 1}}, None, None),
    ({"rewards": [_END]}, "spec.rewards", "with the tool shell or python"),
    (FLOW | {"rewards": [_END]}, "spec.rewards", "with the tool shell or python"),
    ({"tools": [_SERVER], "rewards": [_END]}, "spec.rewards", "with the tool shell or python"),
    (TOOLS | {"rewards": [_END, _END | {"alias": "again"}]}, "spec.rewards", "name it once"),
    (
        {"benchmarks": [{"name": "custom", "path": "a.jsonl", "reward": _END}]},
        "spec.benchmarks[0].reward",
        "use the benchmark workflow",
    ),
    ({"tools": [{"name": "custom"}]}, "spec.tools[0].function", "needs function"),
    ({"tools": [_OWN | {"name": "shell"}]}, "spec.tools[0].function", "no other takes function"),
    ({"tools": [{"name": "mcp"}]}, "spec.tools[0].url", "needs url"),
    ({"tools": [{"name": "python", "only": ["a"]}]}, "spec.tools[0].url", "no other takes url"),
    ({"tools": [_SERVER | {"url": "http://search/mcp?key=abc"}]}, "spec.tools[0].url", ""),
    (
        {"tools": [_SERVER], "sandbox": {"replicas": 1}},
        "spec.sandbox",
        "a tool or a benchmark that runs code",
    ),
    (TOOLS | FLOW, "spec.tools", "brings its own tools"),
    (TOOLS | {"rewards": None}, "spec.rewards", "at least 1"),
    (TOOLS | {"rewards": [{"name": "length"}]}, "spec.rewards", "graded alone"),
    ({"toolUse": {"maxTurns": 2}}, "spec.toolUse", "no effect without tools"),
    (FLOW, None, None),
    (FLOW | {"rewards": None}, "spec.rewards", "at least 1"),
    (FLOW | {"rewards": [{"name": "length"}]}, "spec.rewards", "graded alone"),
    ({"workflow": _OWN, "rewards": None}, None, None),
    ({"workflow": {"name": "solver_judge"}}, "spec.rewards", "built in"),
    ({"workflow": {"name": "custom"}}, "spec.workflow.function", "needs function"),
    ({"workflow": _OWN | {"name": "single_turn"}}, "spec.workflow.name", "belong to a custom"),
    ({"workflow": _OWN | {"maxTurns": 2}}, "spec.workflow.name", "belong to multi_turn"),
    ({"workflow": _OWN | {"solvers": 2}}, "spec.workflow.solvers", "belongs to solver_judge"),
    (TASK_SET, None, None),
    (TASK_SET | {"workflow": _VERIFIERS | {"options": {"agent": {}}, "configMap": "mine"}}, None, None),
    (TASK_SET | {"workflow": _VERIFIERS | {"function": "a:b"}}, "spec.workflow.name", "belong to a custom"),
    ({"workflow": {"name": "verifiers"}}, "spec.workflow.taskset", "verifiers needs this"),
    (TASK_SET | {"workflow": _VERIFIERS | _OWN}, "spec.workflow.taskset", "no other takes it"),
    ({"workflow": _VERIFIERS, "rewards": None}, "spec.workflow", "its own tasks and rewards"),
    ({"workflow": _VERIFIERS, "dataset": None}, "spec.workflow", "its own tasks and rewards"),
    (TASK_SET | {"benchmarks": [{"name": "workflow", "split": "test[:9]"}]}, None, None),
    (
        TASK_SET | {"benchmarks": [{"name": "workflow", "path": "a.jsonl"}]},
        "spec.benchmarks",
        "takes a split",
    ),
    ({"episodes": {"groups": 4}}, "spec.episodes", "an environment or a workflow"),
    ({"episodes": {"advantages": {"method": "Mean"}}}, "spec.episodes", "an environment or a workflow"),
    ({"episodes": {"filter": {}}}, "spec.episodes", "an environment or a workflow"),
    (FLOW | {"episodes": {"advantages": {"discount": 0.9}}}, "spec.episodes.advantages.credit", "PerStep"),
    (
        FLOW | {"episodes": {"advantages": {"divideBySteps": True}}},
        "spec.episodes.advantages.divide",
        "Broadcast",
    ),
    (
        {"algorithm": {"dynamicSampling": {"needs": "MixedSuccess"}}},
        "spec.algorithm.dynamicSampling",
        "succeed",
    ),
    ({"algorithm": {"kl": "abs"}}, "spec.algorithm.kl", "no KL term"),
    (_plays(benchmarks=[{"name": "environment"}]), None, None),
    ({"benchmarks": [{"name": "environment", "environment": _CUBE}]}, None, None),
    ({"benchmarks": [{"name": "environment"}]}, "spec.benchmarks", "one of its own"),
    ({"benchmarks": [{"name": "workflow", "path": "a.jsonl"}]}, "spec.benchmarks", "needs spec.workflow"),
    (FLOW | {"benchmarks": [{"name": "workflow", "split": "test"}]}, "spec.benchmarks", "on the Hub"),
    (FLOW | _ON_HUB | {"benchmarks": [{"name": "workflow", "split": "test"}]}, None, None),
]
CASES = [
    *((manifest(**changes), field, reason) for changes, field, reason in _CHANGES),
    (sft_manifest(benchmarks=[{"name": "environment", "environment": _CUBE}]), None, None),
    (sft_manifest(benchmarks=[{"name": "environment"}]), "spec.benchmarks", "of its own"),
]
