"""Changes to a spec, each with the field that is refused and a part of the reason, or None if it is valid.

The same table checks the Python rules and the schema in a real API server.
"""

from api.context_cases import CASES as CONTEXT_CASES
from api.mixture_cases import CASES as MIXTURE_CASES
from api.mixture_cases import MATHS, mixing
from api.mode_cases import CASES as MODE_CASES
from api.mode_cases import pool
from api.sharding_cases import CASES as SHARDING_CASES
from api.storage_cases import CASES as STORAGE_CASES
from benchmarks.benchmark_cases import CASES as BENCHMARK_CASES
from episodes.episode_cases import CASES as EPISODE_CASES
from episodes.episode_cases import FLOW, PLAYS, TOOLS
from retriever.retriever_cases import CASES as RETRIEVER_CASES
from rewards.reward_cases import CASES as REWARD_CASES
from support.runs import manifest, sft_manifest, sweep_manifest

GPU = {"gpus": 2}
LIGER = {"use_liger_kernel": True}
CODE = {"rewards": [{"name": "code"}]}
E2B = {"provider": "E2B", "secretName": "e2b"}
ROUTER = {"url": "http://router:8000", "secretName": "router"}


def _batch(nodes, gpus, size, passes, generations):
    return {
        "workers": {"nodes": nodes, "gpus": gpus},
        "training": {"perDeviceBatchSize": size, "gradientAccumulationSteps": passes},
        "algorithm": {"generations": generations},
    }


CASES = [
    ({}, None, None),
    ({"algorithm": {"generations": 1}}, "spec.algorithm.generations", "at least 2"),
    ({"algorithm": {"generations": 0}}, "spec.algorithm.generations", "at least 2"),
    (_batch(2, 6, 8, 16, 16), None, None),
    (_batch(1, 7, 1, 1, 7), None, None),
    (_batch(1, 7, 2, 2, 8), "spec.algorithm.generations", "must divide by the generations"),
    (_batch(1, 0, 4, 1, 8), "spec.algorithm.generations", "must divide by the generations"),
    (_batch(1, 0, 4, 1, 8) | {"trainerArgs": {"steps_per_generation": 2}}, None, None),
    ({"workers": {"nodes": 2}}, None, None),
    ({"workers": {"nodes": 2}, "storage": {"existingClaim": "mine"}}, None, None),
    (
        {"workers": {"nodes": 2}, "storage": {"accessMode": "ReadWriteOnce"}},
        "spec.storage.accessMode",
        "must be ReadWriteMany",
    ),
    ({"storage": {"existingClaim": "mine", "size": "1Gi"}}, "spec.storage.existingClaim", "its own size"),
    (
        {"storage": {"existingClaim": "a", "whenDeleted": "Delete"}},
        "spec.storage.whenDeleted",
        "never deleted",
    ),
    ({"storage": {"size": "500"}}, "spec.storage.size", ""),
    ({"workers": GPU}, None, None),
    ({"workers": GPU, "rollout": {"gpus": 0}}, "spec.rollout.gpus", "sidecar needs at least 1"),
    ({"rollout": {"engine": "Sidecar", "gpus": 0}}, None, None),
    (
        {"workers": GPU, "rollout": {"engine": "Colocated", "gpus": 1}},
        "spec.rollout.gpus",
        "only the Sidecar",
    ),
    ({"workers": GPU, "rollout": {"gpus": 4, "tensorParallel": 2}}, None, None),
    ({"workers": GPU, "rollout": {"gpus": 3, "tensorParallel": 2}}, "spec.rollout.tensorParallel", "divide"),
    ({"workers": GPU, "rollout": {"engine": "Colocated", "tensorParallel": 2}}, None, None),
    ({"rollout": {"engine": "vLLM"}}, "spec.rollout.engine", "Sidecar"),
    (pool(), None, None),
    ({"rollout": {"engine": "Pool"}}, "spec.rollout.pool", "set pool.replicas"),
    ({"rollout": {"engine": "Pool", "pool": {}}}, "spec.rollout.pool.replicas", "equired"),
    (pool(replicas=0), "spec.rollout.pool.replicas", "1"),
    (pool({"overlap": True, "maxStaleness": 4}), None, None),
    (pool({"overlap": True, "maxStaleness": 0}), "spec.rollout.maxStaleness", "1"),
    (pool({"gpus": 1}), "spec.rollout.gpus", "pool.gpus"),
    (pool(gpus=0) | {"workers": GPU}, "spec.rollout.pool.gpus", "each server needs at least 1"),
    (pool(gpus=1, gpuResourceName="amd.com/gpu", gpuMemory="24Gi"), None, None),
    (pool(gpuResourceName="amd.com/gpu"), "spec.rollout.pool.gpus", "describe the servers' GPUs"),
    (pool(gpuMemory="24Gi"), "spec.rollout.pool.gpus", "describe the servers' GPUs"),
    (pool({"tensorParallel": 2}, gpus=4), None, None),
    (pool({"tensorParallel": 2}, gpus=3), "spec.rollout.tensorParallel", "divide"),
    (pool({"tensorParallel": 2}) | {"workers": GPU}, "spec.rollout.tensorParallel", "divide"),
    (pool({"tensorParallel": 2}), "spec.rollout.tensorParallel", "divide"),
    (pool(env=[{"name": "HF_TOKEN", "value": "hf_x"}]), "spec.rollout.pool.env[0].value", "a Secret"),
    ({"model": {"attention": "flash_attention_2"}}, "spec.model.attention", "needs a GPU"),
    ({"model": {"dtype": "float16"}}, "spec.model.dtype", "needs a GPU"),
    ({"model": {"name": None, "fromRun": {"name": "warm"}}}, None, None),
    (
        {"model": {"name": None, "fromRun": {"name": "demo", "kind": "GRPORun"}}},
        "spec.model.fromRun",
        "its own",
    ),
    ({"model": {"fromRun": {"name": "warm"}}}, "spec.model", "exactly one of name"),
    ({"model": {"name": None}}, "spec.model", "exactly one of name"),
    ({"preflight": {"warnOnly": ["memry"]}}, "spec.preflight.warnOnly", "memory"),
    ({"workers": GPU, "rollout": {"overlap": True}, "algorithm": {"dynamicSampling": {}}}, None, None),
    ({"rollout": {"overlap": True}}, "spec.rollout.overlap", "only a sidecar"),
    (
        {
            "workers": GPU,
            "rollout": {"overlap": True},
            "trainerArgs": {"vllm_importance_sampling_correction": False},
        },
        "spec.rollout.overlap",
        "need the correction",
    ),
    ({"model": {"name": "--help"}}, "spec.model.name", ""),
    ({"dataset": {"name": "org/data"}}, "spec.dataset", "exactly one of name"),
    ({"dataset": {"path": None}}, "spec.dataset", "exactly one of name"),
    ({"dataset": {"split": "test"}}, "spec.dataset.path", "belong to a Hub data set"),
    ({"training": {"epochs": 1, "maxSteps": 5}}, "spec.training.maxSteps", "not both"),
    ({"training": {"offload": "Optimizer"}}, "spec.training.offload", "needs sharding"),
    ({"training": {"offload": "Optimizer", "sharding": "ZeRO2"}}, None, None),
    (
        {"training": {"offload": "OptimizerAndParameters", "sharding": "ZeRO2"}},
        "spec.training.offload",
        "needs sharding ZeRO3",
    ),
    *(({"checkpoints": {"every": every}}, None, None) for every in (1, 500, "5%", "0.5%", "100%")),
    *(({"checkpoints": {"every": every}}, "spec.checkpoints.every", "") for every in (0, "0%", "101%", "5")),
    ({"workers": {"env": [{"name": "HF_TOKEN", "value": "hf_x"}]}}, "spec.workers.env[0].value", "a Secret"),
    ({"workers": {"resources": {"limits": {"cpu": 2, "memory": "1.5Gi", "rdma/ib": "1"}}}}, None, None),
    ({"workers": {"resources": {"limits": {"memory": "8GB"}}}}, "spec.workers.resources.limits", ""),
    ({"rewards": []}, "spec.rewards", "at least 1"),
    ({"rewards": [{"name": "acuracy"}]}, "spec.rewards[0].name", "accuracy"),
    ({"rewards": [{"name": "format"}, {"name": "format"}]}, "spec.rewards", "the same name"),
    ({"rewards": [{"name": "format"}, {"name": "format", "alias": "other"}]}, None, None),
    (
        {"rewards": [{"name": "format"}, {"name": "custom", "function": "mine:format"}]},
        "spec.rewards",
        "the same name",
    ),
    ({"trainerArgs": {"adam_beta2": 0.99, "generation_kwargs": {"stop": ["x"]}}}, None, None),
    ({"trainerArgs": {"adam_beta2": "high"}}, "spec.trainerArgs.adam_beta2", "number"),
    (CODE | {"sandbox": E2B}, None, None),
    (CODE | {"sandbox": {"provider": "E2B"}}, "spec.sandbox.secretName", "go together"),
    (CODE | {"sandbox": {"isolation": "Runtime"}}, "spec.sandbox.runtimeClassName", "RuntimeClass"),
    (CODE | {"sandbox": {"existingRouter": ROUTER}}, None, None),
    (CODE | {"sandbox": E2B | {"existingRouter": ROUTER}}, "spec.sandbox.existingRouter", "its own provider"),
    (
        CODE | {"sandbox": E2B | {"replicas": 3, "e2b": {"maxConcurrent": 2}}},
        "spec.sandbox.replicas",
        "each replica",
    ),
    ({"sandbox": {"sessions": {"memoryMib": 256}, "replicas": 3}}, None, None),
    ({"sandbox": {"sessions": {}, "existingRouter": ROUTER}}, None, None),
    ({"sandbox": {"pods": {"image": "example.com:5000/a/b@sha256:0f"}}}, None, None),
    ({"sandbox": {"pods": {"max": 1}}}, "spec.sandbox.pods", "at least one pod"),
    ({"sandbox": {"pods": {}, "existingRouter": ROUTER}}, "spec.sandbox.pods", "no effect"),
    (
        {"sandbox": {"sessions": {"diskMib": 9}, "existingRouter": ROUTER}},
        "spec.sandbox.sessions",
        "its flags",
    ),
    (
        {"sandbox": E2B | {"sessions": {}, "e2b": {"maxConcurrent": 3}}},
        "spec.sandbox.sessions",
        "two sandboxes",
    ),
    (
        {"tools": [{"name": "shell"}], "sandbox": E2B | {"e2b": {"maxConcurrent": 3}}},
        "spec.sandbox.replicas",
        "two sandboxes",
    ),
    ({"sandbox": E2B | {"pods": {}, "e2b": {"maxConcurrent": 3}}}, "spec.sandbox.replicas", "two sandboxes"),
    ({"tools": [{"name": "shell"}], "sandbox": E2B | {"e2b": {"maxConcurrent": 4}}}, None, None),
    ({"hub": {"repo": "my-org/qwen2.5", "revision": "v05.30", "secretName": "hf"}}, None, None),
    ({"hub": {"repo": "model"}}, None, None),
    ({"hub": {"repo": "a/b/c"}}, "spec.hub.repo", ""),
    ({"training": {"warmupSteps": 5, "warmupRatio": 0.1}}, "spec.training.warmupSteps", "not both"),
    ({"hub": {"repo": "a/b", "revision": "a..b"}}, "spec.hub.revision", ""),
    ({"hub": {"secretName": "hf"}}, "spec.hub.secretName", "set repo too"),
    ({"hub": {"repo": "org/model.git"}}, "spec.hub.repo", "the Hub takes no name"),
    ({"hub": {"repo": "org/" + "m" * 97}}, "spec.hub.repo", "the Hub takes no name"),
    (
        {"hub": {"repo": "a/b", "secretName": "hf", "readSecretName": "hf"}},
        "spec.hub.readSecretName",
        "the write token",
    ),
    ({"benchmarks": [{"name": "lcb"}, {"name": "lcb"}]}, "spec.benchmarks", "the same name"),
    (
        {"benchmarks": [{"name": "lcb", "alias": "new"}], "evaluation": {"bestBy": "new", "patience": 3}},
        None,
        None,
    ),
    ({"benchmarks": [{"name": "lcb"}], "evaluation": {"bestBy": "gpqa"}}, "spec.evaluation.bestBy", "one of"),
    ({"scheduling": {"gang": True}}, "spec.scheduling.schedulerName", "knows no gangs"),
    ({"scheduling": {"gang": True, "schedulerName": "volcano", "queueName": "team"}}, None, None),
    ({"scheduling": {"topology": {"level": "example.com/rack"}}}, "spec.scheduling.queueName", "only Kueue"),
    ({"scheduling": {"topology": {"level": "example.com/rack"}, "queueName": "team"}}, None, None),
    ({"evaluation": {"patience": 3}}, "spec.evaluation.patience", "add a benchmark"),
    *(({"benchmarks": [one]}, text and "spec.benchmarks[0]", text) for one, text in BENCHMARK_CASES),
    *(({"rewards": [reward]}, text and "spec.rewards[0]", text) for reward, text in REWARD_CASES),
    *STORAGE_CASES,
]

NAMES = [("a" * 40, None), ("a" * 41, "at most 40"), ("7b-run", "start with a letter"), ("qwen2.5", "only")]

# A change to each field that is fixed once training has started.
FIXED = {
    "model": {"model": {"revision": "v2"}},
    "dataset": {"dataset": {"systemPrompt": "Be brief."}},
    "rewards": {"rewards": [{"name": "accuracy", "weight": 2}]},
    "environment": PLAYS,
    "workflow": FLOW,
    "tools": TOOLS,
    **{
        f"toolUse.{limit}": TOOLS | {"toolUse": {limit: 101}}
        for limit in ("maxTurns", "maxCallsPerTurn", "maxTokens", "maxOutputCharacters", "successReward")
    },
    "mixture": mixing(MATHS),
    "episodes.groups": FLOW | {"episodes": {"groups": 2}},
    "episodes.updates": FLOW | {"episodes": {"updates": 2}},
    "episodes.advantages": FLOW | {"episodes": {"advantages": {"over": "Batch"}}},
    "episodes.filter": FLOW | {"episodes": {"filter": {}}},
    "episodes.maskEndings": FLOW | {"episodes": {"maskEndings": ["MaxTurns"]}},
    "algorithm": {"algorithm": {"epsilonHigh": 0.28}},
    "training": {"training": {"lora": {}}},
    "trainerArgs": {"trainerArgs": {"generation_kwargs": {"stop": ["x"]}}},
    "storage": {"storage": {"className": "other"}},
    "resumeFrom": {"resumeFrom": {"folder": "old"}},
    "benchmarks": {"benchmarks": [{"name": "aime24"}]},
    "evaluation.bestBy": {"benchmarks": [{"name": "aime24"}], "evaluation": {"bestBy": "aime24"}},
    "workers.nodes": {"workers": {"nodes": 2}},
    "workers.gpus": {"workers": {"gpus": 1}},
    "rollout.engine": {"rollout": {"engine": "Colocated"}},
    "rollout.maxCompletionTokens": {"rollout": {"maxCompletionTokens": 7}},
    "rollout.temperature": {"rollout": {"temperature": 0.5}},
    "rollout.topP": {"rollout": {"topP": 0.5}},
    "rollout.topK": {"rollout": {"topK": 5}},
    "rollout.minP": {"rollout": {"minP": 0.1}},
    "rollout.repetitionPenalty": {"rollout": {"repetitionPenalty": 1.1}},
    "hub.repo": {"hub": {"repo": "org/model"}},
}
FREE = {"suspend": True, "workers": {"image": "new"}, "checkpoints": {"keep": 9}, "restarts": {"limit": 9}}

_RATES = {"training.learningRate": [1e-6, 1e-5]}
_SCORED = manifest(benchmarks=[{"name": "aime24"}])
# Whole objects of the other kinds.
OBJECTS = [
    *MODE_CASES,
    *SHARDING_CASES,
    *EPISODE_CASES,
    *MIXTURE_CASES,
    *CONTEXT_CASES,
    *RETRIEVER_CASES,
    (sft_manifest(), None, None),
    (
        sft_manifest(workers=GPU, sequences={"packing": True}, trainerArgs=LIGER | {"loss_type": "dft"}),
        None,
        None,
    ),
    (sft_manifest(trainerArgs=LIGER), "spec.trainerArgs.use_liger_kernel", "need a GPU"),
    (manifest(trainerArgs=LIGER), "spec.trainerArgs.use_liger_kernel", "need a GPU"),
    (sft_manifest(logging={"completions": True}), "spec.logging.completions", "generates no"),
    (sft_manifest(dataset={"completionColumn": None}), "spec.dataset", "go together"),
    (sft_manifest(dataset={"textColumn": "text"}), "spec.dataset", "only one of"),
    (sft_manifest(dataset={"name": "org/data"}), "spec.dataset", "exactly one of name"),
    (
        sft_manifest(workers={"nodes": 2}, storage={"accessMode": "ReadWriteOnce"}),
        "spec.storage.accessMode",
        "must be",
    ),
    (sft_manifest(rewards=[{"name": "accuracy"}]), "spec.rewards", "unknown field"),
    (
        sweep_manifest(
            _SCORED, grid=_RATES | {"training.lora": [None, {"rank": 4}]}, halving={"firstStep": 5}
        ),
        None,
        None,
    ),
    (
        sweep_manifest(_SCORED, variants=[{"name": "a", "set": {"rewards": [{"name": "format"}]}}, {}]),
        None,
        None,
    ),
    (sweep_manifest(manifest()), "spec", "set grid, variants or both"),
    (sweep_manifest(manifest(), grid={"training.seed": []}), "spec.grid", "at least 1"),
    (sweep_manifest(manifest(), grid=_RATES, halving={"firstStep": 5}), "spec.halving", "add a benchmark"),
    (
        sweep_manifest(manifest(algorithm={"generations": 3}), grid=_RATES),
        "spec.template.spec.algorithm.generations",
        "must divide",
    ),
]
