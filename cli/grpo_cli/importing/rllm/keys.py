"""rLLM's defaults, and the reasons for those of its keys that go nowhere."""

from typing import Any

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl import keys as verl
from grpo_cli.importing.verl.draft import Upstream
from grpo_cli.importing.verl.keys import ROLLOUT, VALIDATION, below

ARGS = "rllm.workflow.workflow_args"
MASKS = "rllm.compact_filtering"

_DEFAULTS = {
    f"{VALIDATION}.do_sample": True,
    **below("data", train_files=None, val_files=None, prompt_key="prompt", shuffle=True, seed=None),
    **below("data", train_batch_size=1024, max_prompt_length=512, max_response_length=512),
    "data.gen_batch_size": "${mul:${data.train_batch_size},${rllm.rejection_sample.multiplier}}",
    **below("rllm", disable_thinking=False, mask_truncated_samples=False),
    **below("rllm.agent", max_steps=None, trajectory_timeout=None),
    **below("rllm.workflow", n_parallel_tasks=256, retry_limit=3),
    **below(ARGS, timeout=1_000_000, gamma=0, reward_bonus_coeff=0, max_steps=None),
    **below("rllm.stepwise_advantage", enable=False, mode="broadcast", normalize_by_steps=False),
    **below(MASKS, enable=False, mask_env_done=False, mask_max_turns_exceeded=True),
    **below(MASKS, mask_max_prompt_length_exceeded=True, mask_max_response_length_exceeded=True),
    **below(MASKS, mask_timeout=True, mask_error=True),
    **below("rllm.rejection_sample", enable=False, multiplier=1),
}

_SPLITS_CALLS = (None, "calls are not split by their metadata; return a trajectory for each role")
_LACKING: dict[str, tuple[Any, str]] = {
    "rllm.agent.overlong_filter": (False, "belongs to rLLM's agent loop; use rllm.compact_filtering"),
    "rllm.accumulate_reasoning": (False, "the model's chat template decides what earlier turns keep"),
    "rllm.sdk.processing.groupby_key": _SPLITS_CALLS,
    "rllm.sdk.processing.traj_name_key": _SPLITS_CALLS,
    "rllm.workflow.raise_on_error": (False, "an episode that fails costs only itself, and is counted"),
}

_LEFT_OUT = {
    (Topic.NO_EFFECT, "rLLM's classes do not run here, and --workflow picks the workflow"): "rllm.agent.* "
    f"rllm.env.* rllm.workflow.use_workflow rllm.workflow.name {ARGS}.*",
    (Topic.NO_EFFECT, "a step whose prompt does not continue the last one starts a new sequence"): ""
    "rllm.filter_token_mismatch",
    (Topic.NO_EFFECT, "the run has its own endpoint, with a token of its own, and stores the traces"): ""
    "rllm.sdk.proxy.* rllm.sdk.store.*",
    (Topic.NO_EFFECT, "the run generates on its own GPUs, and not at Fireworks"): "fireworks.* "
    "rllm.fireworks.*",
    (Topic.NO_EFFECT, "the lengths under data hold"): f"{ROLLOUT}.prompt_length {ROLLOUT}.response_length",
    (Topic.NO_EFFECT, "a prompt that is too long is never cut"): "data.truncation "
    "data.filter_overlong_prompts*",
    (Topic.NO_EFFECT, "a workflow gets each row as it is"): "data.return_*",
}

RLLM = Upstream(
    "rLLM",
    ("agent_ppo_trainer", "agent_ppo_trainer_megatron"),
    verl.DEFAULTS | _DEFAULTS,
    verl.LACKING | _LACKING,
    verl.LEFT_OUT | _LEFT_OUT,
)
