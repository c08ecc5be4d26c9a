"""No field of a spec is accepted and then ignored.

Each field of each schema is changed, and something that follows from the spec must change with it. A field
that only a running pod reads is in `READ_BY`, and the code named there must read it from that model. The keys
of `trainerArgs` are left to learner/test_trainer_args.py, which trains with them.
"""

import copy
import functools
import itertools
import re
from fnmatch import fnmatchcase

import pytest
from transformers import AutoTokenizer

from api import effects
from api.mixture_cases import MATHS, mixing
from api.mode_cases import CODE, E2B, GPU, KL, PLAYS, REPO, ROUTER, ZERO3, pool
from api.readers import is_read
from api.schema_walk import SCHEMAS, fields, is_leaf
from episodes.episode_cases import TASK_SET
from grpo_api.field_types import attribute_of, fields_of, model_in
from grpo_api.kinds import RESOURCES
from grpo_api.overrides import NoSuchPlace, assign
from grpo_api.validation import InvalidRun, parse_object
from support.runs import manifest, merged, retriever_manifest, sft_manifest, sweep_manifest

# In one process, which then infers the trainer's types once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("reach")]

# By kind and parent: the fields, and the module or package of the trainer that reads them.
_REWARD = "timeoutSeconds pattern language memoryMib comparison floatTolerance scoringMode testsPath"
_REWARD += " url model rubric maxConcurrent maxCompletionTokens requestArgs secretName"  # a judge's
READ_BY = [
    ("*.dataset", "name config split revision path", "data/rows.py"),
    ("GRPORun.dataset", "systemPrompt promptColumn", "data/prompts.py"),
    (
        "SFTRun.dataset",
        "systemPrompt messagesColumn promptColumn completionColumn textColumn",
        "data/examples.py",
    ),
    ("*.model", "chatTemplate", "storage/model_files.py"),
    ("SFTRun.model", "chatTemplateArgs", "train.py"),
    ("SFTRun.model", "revision", "storage/model_files.py"),
    ("RetrieverRun.model", "revision", "storage/model_files.py"),
    ("*.checkpoints", "keep", "storage/run_folder.py"),
    ("*.checkpoints", "maxIntervalSeconds", "runtime/saving.py"),
    ("*.health", "onDivergence", "runtime/attempt.py"),
    ("*.resumeFrom", "step", "storage/resuming.py"),
    ("*.preflight", "warnOnly gpuMemory", "preflight"),
    ("*.hub", "private overwrite", "publishing"),
    ("*.rewards.0", f"{_REWARD} function input", "rewards"),
    ("*.benchmarks.0.reward", f"{_REWARD} function input", "rewards"),
    ("*.rewards.0", "session", "data/tasks.py"),
    ("*.benchmarks.0.reward", "session", "data/tasks.py"),
    ("*.benchmarks.0.reward", "weight", "benchmarks"),
    ("RetrieverRun.benchmarks.0", "path split limit minValue", "retriever"),
    (
        "*.benchmarks.0",
        "path split limit samples temperature topP topK maxCompletionTokens seed systemPrompt "
        "chatTemplateArgs startDate endDate promptColumn",
        "benchmarks",
    ),
    ("*.benchmarks.0", "completionsPath", "benchmarks"),
    ("*.benchmarks.0", "release", "data/benchmark_files.py"),
    ("*.mix.0", "factory", "environments/catalogue.py"),
    ("*.mix.0", "url secretName actionFields observationFields", "environments/openenv"),
    ("*.workflow", "name successReward function options", "workflows"),
    ("*.workflow.taskset", "id split python passEnv unconfined", "workflows/task_sets"),
    ("*.tools.0", "name function url only", "tools"),
    ("*.toolUse", "maxTurns maxCallsPerTurn maxOutputCharacters timeoutSeconds successReward", "."),
    ("*.episodes", "groups keepTraces maxConcurrent", "."),
    ("*.episodes", "timeoutSeconds tries", "episodes"),
    ("*.episodes", "maskEndings", "core/filters.py"),
    ("*.episodes.advantages", "credit over method discount bonus divideBySteps", "core/advantages.py"),
    ("*.episodes.filter", "share by keep", "core/filters.py"),
    ("*.algorithm.dynamicSampling", "maxRounds needs", "."),
    ("GRPORun.algorithm", "generations iterations scaleRewards", "orchestrator"),
    ("GRPORun.algorithm", "maskTruncated", "core/sequences.py"),
    ("GRPORun.algorithm", "kl", "learner/loss_config.py"),
    ("*.dynamicSampling.memory", "groups chance", "orchestrator/task_order.py"),
    ("GRPORun.rollout", "topP topK minP repetitionPenalty gpuMemoryUtilization", "sampling"),
    ("GRPORun.model", "chatTemplateArgs", "."),
    ("GRPORun.logging", "completions", "orchestrator"),
    ("*.logging", "tensorboard", "runtime"),
    ("*.training", "epochs maxSteps", "."),
    ("GRPORun.training", "contextParallel", "learner/loss_config.py"),
    ("SFTRun.training", "contextParallel", "train.py"),
    ("GRPORun.rewards.0", "weight", "."),
    ("*.rollout", "overlap", "sampling"),
    ("*.rollout.sidecar", "timeoutSeconds", "sampling"),
    ("*.rollout.pool", "timeoutSeconds", "sampling"),
    ("*.rollout.pool", "gpuMemory", "preflight"),
    ("RetrieverRun.model", "trustRemoteCode layers scoring pooling queryPrefix passagePrefix", "retriever"),
    (
        "RetrieverRun.training",
        "learningRate warmupSteps finalRatio adamBeta1 adamBeta2 adamEpsilon weightDecay maxGradNorm "
        "perDeviceBatchSize gradientAccumulationSteps maxSteps dropout freezePassageEncoder seed",
        "retriever",
    ),
    (
        "RetrieverRun.algorithm",
        "discount lambda alpha tau topK rankingWeight randomTransitions streams",
        "retriever",
    ),
    ("*.retrieval", "picks maxPassageTokens maxPieceTokens order", "retriever"),
    ("*.retrieval.positions", "scheme interpolation stride", "retriever"),
    ("*.feedback", "scale penalizeExtraPicks stopWhenPaid", "retriever"),
    (
        "*.reader",
        "url systemPrompt chatTemplateArgs maxCompletionTokens temperature topP maxConcurrent timeoutSeconds "
        "retrySeconds",
        "retriever/reader.py",
    ),
]

_ON_HUB = {"dataset": {"path": None, "name": "org/data"}}
_REWARDS = [
    *({"name": name} for name in ("cosine", "repetition_penalty", "soft_overlong_punishment")),
    {"name": "custom", "function": "mine:reward"},
]
_GAMES = [
    *({"name": name} for name in ("frozen_lake", "sokoban", "rubiks_cube")),
    {
        "name": "gymnasium",
        "id": "FrozenLake-v1",
        "actions": ["Left", "Down", "Right", "Up"],
        "options": {"is_slippery": False},
    },
]
_RULES = {"think": False, "maxTurns": 3, "maxActionsPerTurn": 2}
_ENVIRONMENTS = [
    *(_RULES | {"mix": [game | {"instruction": "Go."}]} for game in _GAMES),
    _RULES | {"mix": _GAMES[:2]},
]
_ANSWERS = {"benchmarks": [{"name": "answer_em", "path": "a.jsonl"}]}

# By the start of a field's path: specs in which it may have an effect, as changes to the smallest.
CONTEXTS = {
    "": [{}, GPU],
    "model.fromRun": [{"model": {"name": None, "fromRun": {"name": "other"}}}],
    "training": [ZERO3, {"training": {"maxSteps": None}}],
    "training.nodesPerReplica": [{"training": {"sharding": "FSDP2"}, "workers": {"nodes": 4}}],
    "rewards": [{"rewards": [reward]} for reward in _REWARDS],
    "benchmarks": [{"benchmarks": [{"name": "aime24"}]}, _ANSWERS | {"reader": {"model": "m"}}],
    "benchmarks.0.reward": [{"benchmarks": [{"name": "custom", "path": "a", "reward": r}]} for r in _REWARDS],
    "benchmarks.0.environment": [
        {"benchmarks": [{"name": "environment", "environment": rules}]} for rules in _ENVIRONMENTS
    ],
    "environment": [PLAYS | {"environment": rules} for rules in _ENVIRONMENTS],
    "evaluation": [
        {"benchmarks": [one, one | {"alias": "second"}], "storage": {"accessMode": "ReadWriteMany"}}
        for one in ({"name": "aime24"}, {"name": "fact_f1", "path": "a.jsonl"})
    ],
    "retrieval": [{"retrieval": {"positions": {"scheme": "Random"}}}],
    "feedback": [_ANSWERS | {"reader": {"model": "m"}}],
    "episodes": [PLAYS],
    "workflow": [
        {"workflow": {"name": "multi_turn"}},
        {"workflow": {"name": "custom", "function": "mine:flow"}},
        {"workflow": {"name": "solver_judge"}, "rewards": None},
        GPU | TASK_SET,
    ],
    "tools": [
        {"tools": [tool]}
        for tool in (
            {"name": "python"},
            {"name": "custom", "function": "a:b"},
            {"name": "mcp", "url": "http://a"},
        )
    ],
    "toolUse": [{"tools": [{"name": "python"}]}],
    "hub": [REPO],
    "preflight": [{"preflight": {"enabled": True}}],
    "halving": [{"halving": {"firstStep": 10}}],
    "scheduling": [{"scheduling": {"schedulerName": "volcano"}}],
    "scheduling.topology": [{"scheduling": {"queueName": "team", "topology": {"level": "rack"}}}],
    "resumeFrom": [{"resumeFrom": {"folder": "old"}}],
    "logging.wandb": [{"logging": {"wandb": {"project": "mine"}}}],
    "rollout": [GPU | {"rollout": {"gpus": 2}}],
    "rollout.maxStaleness": [GPU | {"rollout": {"overlap": True}}],
    "rollout.pool": [GPU | pool()],
    "reader": [
        _ANSWERS | {"reader": {"model": "m"}},
        _ANSWERS | {"reader": {"model": "m", "url": "http://r"}},
    ],
    "storage": [{"storage": {"url": "s3://bucket/runs", "secretName": "s3"}}],
    "restarts": [{"restarts": {"limit": 1}}],
    "sandbox": [
        merged(code, more)
        for code in (CODE, {"benchmarks": [{"name": "lcb"}]})
        for more in ({}, E2B, ROUTER, {"sandbox": {"runtimeClassName": "gvisor"}})
    ],
    "sandbox.pods": [{"sandbox": {"pods": {"image": "app:1"}}}],
}


def _as_source(changes):
    spec = manifest(**changes)["spec"]
    own = {
        key: spec[key] for key in ("dataset", "rewards", "environment", "workflow", "tools") if key in spec
    }
    return mixing({"name": "mine"} | own, training={"maxSteps": 5})


CONTEXTS |= {
    "mixture": [_as_source({})],
    **{
        f"mixture.0.{key}": list(map(_as_source, CONTEXTS[key]))
        for key in ("rewards", "environment", "workflow", "tools")
    },
    "benchmarks.0.source": [
        mixing(
            MATHS | {"name": "other", "maxCompletionTokens": 9},
            benchmarks=[{"name": "custom", "path": "a", "reward": {"name": "format"}}],
        )
    ],
}
# Where the schema does not say what a value looks like.
VALUES = {
    "*.env.0.name": ["OTHER"],
    "*.volumeMounts": [[{"name": "mine", "mountPath": "/mine"}]],
    "storage.url": ["gs://other"],
    "*.url": ["http://other"],
    "*[sS]ize": ["3Gi", 5, 7, 16],
    "*.requests": [{"cpu": 3}],
    "*.limits": [{"cpu": 3}],
    "*.actions": [["Up", "Left", "Down", "Right"]],
    "*.successReward": [-1],
    "*.fromRun.name": ["another"],
    "restarts.limit": [0],
    "*.mix.0.options": [{"map_name": "8x8"}],
    "*.mix.0.id": ["FrozenLake8x8-v1"],
    "*environment.maxPromptTokens": [250],
    "*.bestBy": ["second"],
    "model.name": ["org/other"],
    "halving.standardErrors": [3],
    "grid.0.field": ["rollout.topK"],
    "grid.0.values": [[5, 6]],
    "variants.0.set": [{"rollout.topK": 3}],
    "variants.0.unset": [["algorithm.beta"]],
    "variants.0.name": ["7"],
}
# They have one valid value, so nothing else is accepted.
CONSTANTS = (
    "SFTRun.logging.completions",
    "SFTRun.benchmarks.0.source",
    "RetrieverRun.logging.completions",
    "RetrieverRun.model.fromRun.kind",
)
# Changes that are valid only together.
WITH = {"sandbox.provider": {"sandbox.secretName": "e2b"}}
# A list needs an item before the item's fields can change.
_ITEMS = {"env": {"name": "MINE"}, "imagePullSecrets": {"name": "mine"}, "variants": {}}

_UNCHECKED = {"preflight": {"enabled": False}}
SMALLEST = {
    "GRPORun": manifest(**_UNCHECKED),
    "SFTRun": sft_manifest(),
    "RetrieverRun": retriever_manifest(),
    "GRPOSweep": sweep_manifest(
        manifest(benchmarks=[{"name": "aime24"}], **KL), grid={"training.seed": [1, 2]}, maxConcurrent=2
    ),
}


def _first(table, path):
    return next((value for pattern, value in table.items() if fnmatchcase(path, pattern)), None)


def _values(path, node):
    if given := _first(VALUES, path):
        return given
    if "enum" in node:
        return node["enum"]
    match node.get("type"):
        case "boolean":
            return [True, False]
        case "integer":
            return [2, 1, 16, 0, 5000]
        case "number":
            return [0.5, -0.25, 0, 3]
        case "array":
            return [[value] for value in _values(f"{path}.0", node["items"])]
        case "object":
            return [{"mine": "other"}]
    return ["other", 7]


def _parsed(document):
    try:
        return parse_object(document, "")
    except InvalidRun:
        return None


def _changed(document, changes):
    document = copy.deepcopy(document)
    try:
        for path, value in changes.items():
            assign(document["spec"], path, value)
    except NoSuchPlace:
        return None
    return document


@functools.cache
def _starts(kind, start, items):
    """The valid objects among the contexts. `items` is the path of a list that must have one."""
    item = {items: [_ITEMS[items.rpartition(".")[2]]]} if items else {}
    known = (each for each in CONTEXTS[start] if each.keys() <= SCHEMAS[kind]["spec"]["properties"].keys())
    documents = (_changed(merged(SMALLEST[kind], {"spec": each}), item) for each in known)
    return [(document, parsed) for document in documents if document and (parsed := _parsed(document))]


def _pairs(kind, path, node):
    """Valid objects that differ in this field."""
    items = re.match(rf"(.*\b(?:{'|'.join(_ITEMS)}))\.0\.", path)
    for start in sorted(filter(path.startswith, CONTEXTS), key=len, reverse=True):
        for document, before in _starts(kind, start, items and items[1]):
            others = (_changed(document, {path: v} | WITH.get(path, {})) for v in _values(path, node))
            parsed = map(_parsed, filter(None, others))
            # Two, as the first may be what an unset field stands for.
            for after in itertools.islice((each for each in parsed if each and each != before), 2):
                yield before, after


@pytest.fixture(scope="module")
def has_effect(tiny_model):
    tokenizer, known = AutoTokenizer.from_pretrained(tiny_model), {}

    def differs(effect, before, after):
        if (key := (effect, id(before))) not in known:
            known[key] = effect(before, tokenizer)
            assert known[key] == effect(before, tokenizer), f"{effect.__name__} differs by itself"
        return known[key] != effect(after, tokenizer)

    def has_effect(kind, path, node):
        places = _first(effects.PLACES, f"{kind}.{path}")
        return any(differs(effect, *pair) for pair in _pairs(kind, path, node) for effect in places)

    return has_effect


def is_read_by(place, kind, path):
    *parents, name = path.split(".")
    model = RESOURCES[kind]
    for part in ("spec", *(part for part in parents if part != "0")):
        model = model_in(fields_of(model)[part].annotation)
    return is_read(model, attribute_of(model, name), place)


def leaves(kind):
    """A sweep's template is a GRPORun's spec, which its runs get whole."""
    found = fields(SCHEMAS[kind]["spec"], "")
    elsewhere = ("template.spec.", "trainerArgs.")
    return [(path, node) for path, node in found if is_leaf(node) and not path.startswith(elsewhere)]


@pytest.mark.parametrize("kind", SCHEMAS)
def test_every_field_reaches_something(kind, has_effect):
    def reaches(path, node):
        if f"{kind}.{path}" in CONSTANTS:
            return not any(_pairs(kind, path, node))
        parent, _, name = f"{kind}.{path}".rpartition(".")
        for pattern, names, place in READ_BY:
            if fnmatchcase(parent, pattern) and name in names.split():
                return is_read_by(place, kind, path)
        return has_effect(kind, path, node)

    ignored = [path for path, node in leaves(kind) if not reaches(path, node)]
    assert not ignored, " ".join(ignored)


def test_field_that_nothing_reads_is_found(has_effect):
    """A retriever's seed changes no object and no plan, so only its entry in READ_BY lets it pass."""
    node = dict(leaves("RetrieverRun"))["training.seed"]
    assert any(_pairs("RetrieverRun", "training.seed", node))
    assert not has_effect("RetrieverRun", "training.seed", node)


def test_a_field_of_the_same_name_in_another_model_does_not_count():
    assert is_read_by("retriever/reader.py", "RetrieverRun", "reader.temperature")
    assert not is_read_by("retriever/reader.py", "GRPORun", "rollout.temperature")
