"""RAGEN's defaults and catalogue, and the reasons for those of its keys that go nowhere."""

from typing import Any

from grpo_api.base import Json
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl import keys as verl
from grpo_cli.importing.verl.draft import Upstream
from grpo_cli.importing.verl.keys import ACTOR, MODEL, ROLLOUT, VALIDATION, below


def _entry(tag: str, kind: str, actions: int, hint: int, **settings: Any) -> Json:
    own = below(f"custom_envs.{tag}", env_type=kind, max_actions_per_traj=actions, max_tokens=hint)
    return own | below(f"custom_envs.{tag}.env_config", **settings)


_CATALOGUE = {
    **_entry("rubikscube", "rubikscube", 20, 96, scramble_depth=1, max_steps=20),
    **_entry("SimpleSokoban", "sokoban", 10, 100, dim_x=6, dim_y=6, num_boxes=1),
    **_entry("LargerSokoban", "sokoban", 10, 100, dim_x=8, dim_y=8, num_boxes=2),
    **_entry(
        "CoordSokoban", "sokoban", 10, 120, dim_x=6, dim_y=6, num_boxes=1, observation_format="grid_coord"
    ),
    **_entry("FrozenLake", "frozen_lake", 10, 100, size=None, p=None, success_rate=None),
    **_entry("CoordFrozenLake", "frozen_lake", 10, 120, observation_format="grid_coord"),
}
TAGS = list(dict.fromkeys(key.split(".")[1] for key in _CATALOGUE))

_BASE = {
    "model_path": None,
    "micro_batch_size_per_gpu": 1,
    "ppo_mini_batch_size": 32,
    "system.CUDA_VISIBLE_DEVICES": None,
    **below("seed", train=10000, val=123),
    **below("lora", rank=0, alpha=16, target_modules="all-linear"),
    **below(MODEL, lora_rank="${lora.rank}", lora_alpha="${lora.alpha}"),
    **below(MODEL, target_modules="${lora.target_modules}", path="${model_path}"),
    **below(ACTOR, ppo_mini_batch_size="${ppo_mini_batch_size}", entropy_coeff=0.001, clip_ratio_high=0.28),
    **below(ACTOR, ppo_micro_batch_size_per_gpu="${micro_batch_size_per_gpu}"),
    **below(ACTOR, kl_loss_coef=0, kl_loss_type="kl"),
    **below(ROLLOUT, tensor_model_parallel_size=1, max_model_len=3600, response_length=400),
    **below(ROLLOUT, rollout_filter_ratio=0.25, rollout_filter_type="largest"),
    **below(ROLLOUT, rollout_filter_metric="reward_variance"),
    **below(VALIDATION, temperature=0.5),
    **below("trainer", total_training_steps=200, n_gpus_per_node=1, test_freq=10, project_name="ragen"),
    **below("agent_proxy", max_context_window=-1, max_turn=5, max_actions_per_turn=5, action_sep="||"),
    **below("agent_proxy", use_turn_scores=False, enable_think=True),
    **below("agent_proxy.reward_normalization", grouping="state", method="identity"),
    "es_manager.format_penalty": -0.1,
    **below("es_manager.train", env_groups=8, group_size=16),
    **below("es_manager.val", env_groups=256, group_size=1),
    **below("es_manager.train.env_configs", tags=None, n_groups=None),
    **below("es_manager.val.env_configs", tags=None, n_groups=None),
}

_LENGTH_WEIGHT = (False, "advantages are not weighted by length")
_LACKING: dict[str, tuple[Any, str]] = {
    "grpo_advantage_length_weight": _LENGTH_WEIGHT,
    f"{ACTOR}.grpo_advantage_length_weight": _LENGTH_WEIGHT,
    "algorithm.bi_level_gae": (False, "there is no critic; agent_proxy.use_turn_scores gives credit by turn"),
    "trainer.validation_steps": (1, "validation plays its puzzles once; raise es_manager.val.group_size"),
}

_LEFT_OUT = {
    (Topic.NO_EFFECT, "RAGEN's evaluation does not read these either"): f"{ROLLOUT}.prompt_length "
    "ctx_manager.generation.gen_config.*",
    (Topic.NO_EFFECT, "the temperature decides, and 0 is greedy"): f"{ROLLOUT}.do_sample "
    f"{VALIDATION}.do_sample",
    (Topic.NO_EFFECT, "es_manager and the rollout's lengths size the batch"): "data.train_batch_size "
    f"data.max_prompt_length data.max_response_length {VALIDATION}.n",
    (Topic.NO_EFFECT, "a benchmark measures entropy in its own way"): f"{VALIDATION}.logprobs",
    (Topic.NO_EFFECT, "a benchmark keeps its episodes as JSONL in the run's folder"): "output.*",
    (Topic.NO_EFFECT, "there is no critic"): "algorithm.high_level_gamma",
    (Topic.NO_EFFECT, "nothing that is carried over refers to it"): "model_path lora.* ppo_mini_batch_size "
    "micro_batch_size_per_gpu",
    (Topic.NO_EFFECT, "every episode advances by itself"): "custom_envs.*.parallel_friendly "
    "custom_envs.*.max_workers",
}

RAGEN = Upstream(
    "RAGEN",
    ("base", "envs"),
    verl.DEFAULTS | _BASE | _CATALOGUE,
    verl.LACKING | _LACKING,
    {
        reason: f"{verl.LEFT_OUT.get(reason, '')} {_LEFT_OUT.get(reason, '')}"
        for reason in (*verl.LEFT_OUT, *_LEFT_OUT)
    },
)
