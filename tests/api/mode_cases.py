"""Fields that only some modes read, for the table that checks both Python and the API server."""

from support.runs import manifest, merged, retriever_manifest, sft_manifest

GPU = {"workers": {"gpus": 1}}
CODE = {"rewards": [{"name": "code"}]}
E2B = {"sandbox": {"provider": "E2B", "secretName": "e2b"}}
ROUTER = {"sandbox": {"existingRouter": {"url": "http://router:8000", "secretName": "router"}}}
KL = {"algorithm": {"beta": 0.1}}
SCORED = {"benchmarks": [{"name": "aime24"}]}
REPO = {"hub": {"repo": "org/model"}}
CHECKED, UNCHECKED = ({"preflight": {"enabled": is_on}} for is_on in (True, False))
ZERO3 = {"training": {"sharding": "ZeRO3"}}
PLAYS = {
    "dataset": None,
    "rewards": None,
    "environment": {"mix": [{"name": "sokoban"}]},
    "training": {"maxSteps": 5},
}
_HELD_OUT_CODE = {"name": "custom", "path": "held-out.jsonl", "reward": {"name": "code"}}


def engine(name):
    return {"rollout": {"engine": name}}


def pool(rollout=None, **fields):
    return {"rollout": {"engine": "Pool", "pool": {"replicas": 2} | fields} | (rollout or {})}


def loss(name):
    return {"algorithm": {"loss": name}}


def trl(**options):
    return {"trainerArgs": options}


def _nested(path, value):
    first, _, rest = path.partition(".")
    return {first: _nested(rest, value) if rest else value}


# A field, a value, a spec in which that has an effect, and one in which it has none.
_OF_GRPO = [
    ("episodes", {"tries": 1}, PLAYS, {}),
    (
        "episodes.advantages.over",
        "Batch",
        PLAYS,
        PLAYS | {"episodes": {"advantages": {"method": "Identity"}}},
    ),
    ("trainerArgs.shuffle_dataset", False, {}, PLAYS),
    ("update.maxTokens", 64, PLAYS | {"update": {"packed": False}}, {"update": {"packed": False}}),
    ("rollout.sidecar", {"args": ["--enforce-eager"]}, GPU, {}),
    ("rollout.sidecar", {"weightsMedium": "Disk"}, engine("Sidecar"), GPU | engine("Colocated")),
    ("rollout.gpuMemoryUtilization", 0.5, GPU, engine("Sidecar")),
    ("rollout.gpuMemoryUtilization", 0.5, engine("Colocated"), GPU | engine("Transformers")),
    ("rollout.gpuMemoryUtilization", 0.5, GPU | pool(), pool()),
    ("rollout.sidecar", {"timeoutSeconds": 5}, GPU, GPU | pool()),
    ("rollout.pool", {"replicas": 3}, pool(), GPU),
    ("rollout.maxStaleness", 2, GPU | {"rollout": {"overlap": True}}, GPU),
    ("rollout.maxStaleness", 1, pool({"overlap": True}), pool()),
    ("rollout.maxLogprobGap", 0.5, pool(), {}),
    ("trainerArgs.vllm_model_impl", "transformers", pool(), {}),
    ("trainerArgs.vllm_importance_sampling_clip_max", 2, pool(), {}),
    ("trainerArgs.vllm_enable_sleep_mode", True, engine("Colocated"), GPU | pool()),
    ("trainerArgs.vllm_enable_sleep_mode", True, engine("Colocated"), GPU),
    ("trainerArgs.vllm_model_impl", "transformers", GPU, {}),
    ("rollout.maxLogprobGap", 0.5, GPU, {}),
    ("trainerArgs.vllm_importance_sampling_clip_max", 2, GPU, {}),
    (
        "trainerArgs.vllm_importance_sampling_mode",
        "token_mask",
        GPU | trl(vllm_importance_sampling_correction=True),
        GPU | trl(vllm_importance_sampling_correction=False),
    ),
    ("algorithm.epsilon", 0.1, loss("cispo"), loss("sapo")),
    ("trainerArgs.delta", 3, {}, loss("cispo")),
    ("trainerArgs.sapo_temperature_pos", 2, loss("sapo"), {}),
    ("trainerArgs.vespo_k_neg", 2, loss("vespo"), {}),
    ("trainerArgs.sync_ref_model", True, KL, {}),
    ("trainerArgs.use_bias_correction_kl", False, KL, {"algorithm": {"beta": 0.1, "kl": "abs"}}),
    ("trainerArgs.log_unique_prompts", True, {"logging": {"completions": True}}, {}),
    ("trainerArgs.ref_model_sync_steps", 5, KL | trl(sync_ref_model=True), KL | trl(sync_ref_model=False)),
    ("trainerArgs.entropy_target", 1, trl(use_adaptive_entropy=True), {}),
    ("trainerArgs.ddp_static_graph", True, {}, ZERO3),
    (
        "trainerArgs.gradient_checkpointing_kwargs",
        {"use_reentrant": True},
        {},
        {"training": {"gradientCheckpointing": False}},
    ),
    ("trainerArgs.liger_kernel_config", {"rope": False}, GPU | trl(use_liger_kernel=True), GPU),
    ("sandbox", {"replicas": 3}, CODE, SCORED),
    ("sandbox", {"image": "mine"}, {"benchmarks": [_HELD_OUT_CODE]}, {}),
    ("sandbox.e2b", {"template": "mine"}, CODE | E2B, CODE),
    ("sandbox.workers", 4, CODE, CODE | E2B),
    ("sandbox.nodeSelector", {"pool": "cpu"}, CODE, CODE | ROUTER),
    ("evaluation", {"maxConcurrent": 2}, SCORED, {}),
    ("hub.publisher", {"image": "mine"}, SCORED, {}),
    ("preflight.resources", {"limits": {"cpu": 2}}, CHECKED, UNCHECKED),
    ("preflight.timeoutSeconds", 60, CHECKED, UNCHECKED),
    ("trainerArgs.pad_to_multiple_of", 8, {"update": {"packed": False}}, {}),
    ("hub.revision", "v1", REPO, {}),
    ("hub.private", False, REPO, {}),
    ("hub.publish", "BestAndLast", REPO, {}),
    ("model.revision", "v1", {}, {"model": {"name": None, "fromRun": {"name": "warm"}}}),
]
_OF_SFT = [
    ("sandbox", {"replicas": 3}, {"benchmarks": [{"name": "lcb"}]}, SCORED),
    ("trainerArgs.packing_strategy", "wrapped", {"sequences": {"packing": True}}, {}),
    ("trainerArgs.truncation_mode", "keep_end", {}, {"sequences": {"packing": True}}),
]
_READS = {"feedback": {"source": "Reader"}}
_OF_RETRIEVER = [
    ("evaluation", {"gpus": 1}, {"benchmarks": [{"name": "fact_f1", "path": "a.jsonl"}]}, {}),
    (
        "reader.topP",
        0.5,
        _READS | {"reader": {"model": "m", "temperature": 1}},
        _READS | {"reader": {"model": "m"}},
    ),
]
_GIVEN = {"completionsPath": "a.jsonl"}
# A benchmark's field, a value, and what leaves that without effect.
_OF_BENCHMARK = [
    ("topP", 0.5, {"temperature": 0}),
    ("topK", 5, {"temperature": 0}),
    ("seed", 1, {"temperature": 0}),
    ("seed", 1, _GIVEN),
    ("samples", 2, _GIVEN),
    ("gpus", 1, _GIVEN),
]


def _cases(make, rows):
    for path, value, read, unread in rows:
        change = {"spec": _nested(path, value)}
        yield merged(make(**read), change), None, None
        yield merged(make(**unread), change), f"spec.{path}", "has no effect"


def _benchmark_cases():
    for name, value, unread in _OF_BENCHMARK:
        entry = {"name": "aime24", name: value}
        yield manifest(benchmarks=[entry]), None, None
        yield manifest(benchmarks=[entry | unread]), f"spec.benchmarks[0].{name}", "has no effect"


CASES = [
    *_benchmark_cases(),
    (manifest(benchmarks=[{"name": "aime24", "gpus": 0, "topP": 0.5} | _GIVEN]), None, None),
    (manifest(preflight={"enabled": False, "warnOnly": ["data"], "gpuMemory": "40Gi"}), None, None),
    *_cases(manifest, _OF_GRPO),
    *_cases(sft_manifest, _OF_SFT),
    *_cases(retriever_manifest, _OF_RETRIEVER),
    (manifest(**PLAYS, **trl(pad_to_multiple_of=8)), "spec.trainerArgs", "episodes take none of"),
    (sft_manifest(**trl(dataloader_num_workers=2, label_smoothing_factor=0.1)), None, None),
]
