"""Mixtures, for the table that checks both Python and the API server."""

from support.runs import manifest, sft_manifest, sweep_manifest

MATHS = {"name": "maths", "weight": 3, "dataset": {"path": "maths.jsonl"}, "rewards": [{"name": "accuracy"}]}
CODE = {"name": "code", "dataset": {"path": "code.jsonl"}, "rewards": [{"name": "binary_code"}]}
GAME = {"name": "game", "environment": {"mix": [{"name": "sokoban"}]}}
FLOW = MATHS | {"name": "flow", "workflow": {"name": "multi_turn"}}
BRIEF = MATHS | {"dataset": {"path": "maths.jsonl", "systemPrompt": "Be brief."}}
STEPS = {"training": {"maxSteps": 5}}
_LONGEST = [{"name": "custom", "function": f"{'m' * 240}:reward_{number}"} for number in range(16)]
SMALL_E2B = {"provider": "E2B", "secretName": "e2b", "e2b": {"maxConcurrent": 3}}


def mixing(*sources, **spec):
    """Changes to a spec that has a data set and rewards."""
    return {"dataset": None, "rewards": None, "mixture": list(sources)} | spec


def _run(*sources, **spec):
    return manifest(**mixing(*sources, **spec))


def _scored(*sources, **benchmark):
    return _run(*sources, benchmarks=[benchmark], **STEPS)


CASES = [
    (_run(MATHS), None, None),
    (_run(MATHS, CODE, GAME, FLOW, **STEPS), None, None),
    (_run(*(MATHS | {"name": f"s{n}", "rewards": _LONGEST} for n in range(8))), None, None),
    (_run(*(MATHS | {"name": f"s{n}"} for n in range(9))), "spec.mixture", "at most 8"),
    (_run(), "spec.mixture", "at least 1"),
    (_run(MATHS, MATHS), "spec.mixture", "two sources have the same name"),
    (_run(MATHS | {"name": "a/b"}), "spec.mixture[0].name", ""),
    (_run(MATHS | {"weight": 0}), "spec.mixture[0].weight", "greater than 0"),
    (_run(MATHS, dataset={"path": "a.jsonl"}), "spec.mixture", "each source has its own"),
    (_run(MATHS, rewards=[{"name": "format"}]), "spec.mixture", "each source has its own"),
    (_run(MATHS, workflow={"name": "multi_turn"}), "spec.mixture", "each source has its own"),
    (_run(MATHS, tools=[{"name": "shell"}]), "spec.mixture", "each source has its own"),
    (_run(CODE, MATHS | {"tools": [{"name": "shell"}]}, toolUse={"maxTurns": 2}), None, None),
    (
        _run(CODE, MATHS | {"tools": [{"name": "python"}]}, sandbox=SMALL_E2B),
        "spec.sandbox.replicas",
        "two sandboxes",
    ),
    (_run(CODE, MATHS, sandbox=SMALL_E2B), None, None),
    (_run(FLOW | {"tools": [{"name": "shell"}]}), "spec.mixture[0].tools", "brings its own tools"),
    (_run(MATHS, environment=GAME["environment"], **STEPS), "spec.mixture", "each source has its own"),
    (_run(MATHS, {"name": "b", "rewards": CODE["rewards"]}), "spec.mixture[1].dataset", "is required"),
    (_run(MATHS, CODE | {"dataset": {}}), "spec.mixture[1].dataset", "exactly one of name"),
    (_run(MATHS, CODE | {"rewards": []}), "spec.mixture[1].rewards", "at least 1 is required"),
    (_run(MATHS | {"rewards": MATHS["rewards"] * 2}), "spec.mixture[0].rewards", "the same name"),
    (_run(MATHS | {"rewards": [{"name": "custom"}]}), "spec.mixture[0].rewards[0]", "needs function"),
    (_run(MATHS | GAME, **STEPS), "spec.mixture[0].environment", "makes its own puzzles"),
    (_run(FLOW | {"rewards": [{"name": "length"}]}), "spec.mixture[0].rewards", "use cosine"),
    (_run(MATHS | {"rewards": [{"name": "length"}]}, FLOW), None, None),
    (_run(MATHS | {"workflow": {"name": "solver_judge"}}), "spec.mixture[0].rewards", "built in"),
    (_run(MATHS | {"maxCompletionTokens": 1024}), None, None),
    (_run(MATHS, CODE | {"maxCompletionTokens": 1025}), "spec.mixture", "must not exceed"),
    (_run(MATHS, GAME), "spec.training.maxSteps", "never runs out"),
    (_run(MATHS, FLOW, episodes={"groups": 3}), None, None),
    (_run(MATHS, CODE, episodes={"groups": 3}), "spec.episodes", "has no effect"),
    (
        _run(MATHS, FLOW, training={"gradientAccumulationSteps": 2}),
        "spec.training.gradientAccumulationSteps",
        "episodes.groups",
    ),
    (_run(MATHS, CODE, algorithm={"generations": 3}), "spec.algorithm.generations", "must divide"),
    (_run(MATHS, CODE, sandbox={"replicas": 3}), None, None),
    (_run(MATHS, sandbox={"replicas": 3}), "spec.sandbox", "has no effect"),
    (_run(MATHS, trainerArgs={"shuffle_dataset": False}), None, None),
    (_run(GAME, trainerArgs={"shuffle_dataset": False}, **STEPS), "spec.trainerArgs.shuffle", "no effect"),
    (_scored(MATHS, name="aime24"), None, None),
    (_scored(MATHS, name="aime24", source="code"), "spec.benchmarks", "the name of a source"),
    (_scored(BRIEF, name="aime24"), "spec.benchmarks", "set its source"),
    (_scored(BRIEF, name="aime24", source="maths"), None, None),
    (_scored(BRIEF, name="aime24", systemPrompt=""), None, None),
    (_scored(BRIEF, GAME, name="environment", source="game"), None, None),
    (_scored(MATHS, GAME, name="environment"), "spec.benchmarks", "a source that has one"),
    (_scored(MATHS, GAME, name="environment", source="maths"), "spec.benchmarks", "a source that has one"),
    (_scored(MATHS, FLOW, name="workflow", path="a.jsonl", source="flow"), None, None),
    (_scored(MATHS, FLOW, name="workflow", path="a.jsonl"), "spec.benchmarks", "a source that has them"),
    (_scored(MATHS, FLOW, name="workflow", split="test", source="flow"), "spec.benchmarks", "on the Hub"),
    (manifest(benchmarks=[{"name": "aime24", "source": "maths"}]), "spec.benchmarks", "the name of a source"),
    (sft_manifest(benchmarks=[{"name": "aime24", "source": "maths"}]), "spec.benchmarks", "remove source"),
    (sweep_manifest(_run(MATHS, CODE), grid={"mixture.1.weight": [1, 2]}), None, None),
    (
        sweep_manifest(_run(MATHS, CODE | {"rewards": []}), grid={"training.seed": [1, 2]}),
        "spec.template.spec.mixture[1].rewards",
        "at least 1 is required",
    ),
]
