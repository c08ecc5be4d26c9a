"""verl's defaults, and the reasons for those of its keys that go nowhere."""

from typing import Any

from grpo_api.base import Json
from grpo_cli.importing.notes import Topic

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
OPTIM = f"{ACTOR}.optim"
OPTIM_OVERRIDES = f"{OPTIM}.override_optimizer_config"
CORRECTION = "algorithm.rollout_correction"
VALIDATION = f"{ROLLOUT}.val_kwargs"


def below(section: str, **values: Any) -> Json:
    return {f"{section}.{name}": value for name, value in values.items()}


DEFAULTS = {
    **below(MODEL, path=None, trust_remote_code=False, custom_chat_template=None),
    **below(MODEL, enable_gradient_checkpointing=True, lora_rank=0, lora_alpha=16),
    **below(MODEL, target_modules="all-linear"),
    **below(ACTOR, strategy="fsdp", ppo_mini_batch_size=256, ppo_epochs=1, grad_clip=1),
    **below(ACTOR, use_dynamic_bsz=False, ppo_max_token_len_per_gpu=16384, ppo_micro_batch_size_per_gpu=None),
    **below(ACTOR, clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.2, clip_ratio_c=3),
    **below(ACTOR, loss_agg_mode="token-mean", entropy_coeff=0, ulysses_sequence_parallel_size=1),
    **below(ACTOR, use_kl_loss=False, kl_loss_coef=0.001, kl_loss_type="low_var_kl"),
    **below(f"{ACTOR}.fsdp_config", param_offload=False, optimizer_offload=False),
    **below(f"{ACTOR}.fsdp_config", offload_policy=False, fsdp_size=-1),
    **below(OPTIM, lr=1e-6, weight_decay=0.01, betas=[0.9, 0.999], min_lr_ratio=0),
    **below(OPTIM, lr_scheduler_type="constant", warmup_style=None),
    **below(OPTIM, lr_warmup_steps=-1, lr_warmup_steps_ratio=0),
    **below(ROLLOUT, name="vllm", dtype="bfloat16", n=1, temperature=1, top_p=1, top_k=-1),
    **below(ROLLOUT, tensor_model_parallel_size=2, gpu_memory_utilization=0.5, free_cache_engine=True),
    **below(VALIDATION, n=1, temperature=0, top_p=1, top_k=-1),
    **below("algorithm", adv_estimator="gae", norm_adv_by_std_in_grpo=True),
    **below("trainer", nnodes=1, n_gpus_per_node=8, total_epochs=30, total_training_steps=None),
    **below("trainer", save_freq=-1, test_freq=-1, val_before_train=True, max_actor_ckpt_to_keep=None),
    **below("trainer", logger=None, project_name="verl_examples"),
    **below("custom_reward_function", path=None, name=None),
    "reward_model.enable": False,
}

LACKING: dict[str, tuple[Any, str]] = {
    f"{ACTOR}.policy_loss.loss_mode": ("vanilla", "the clipped loss is used; spec.algorithm.loss has others"),
    f"{MODEL}.lora_adapter_path": (None, "adapters start afresh; merge these into the model first"),
    f"{ROLLOUT}.ignore_eos": (False, "a reply ends at its end-of-sequence token"),
    "algorithm.use_kl_in_reward": (
        False,
        "rewards have no KL term; spec.algorithm.beta puts one in the loss",
    ),
    "trainer.critic_warmup": (0, "there is no critic, so the policy learns from the first batch"),
    "trainer.resume_from_path": (None, "the run starts from the model; name an exported one as the model"),
    "trainer.val_only": (False, "the manifest trains too; `grpo eval` runs a benchmark alone"),
}

LEFT_OUT = {
    (Topic.NO_EFFECT, "settings of Hydra and Ray, which are not used"): "hydra.* ray_kwargs.* ray_init.* "
    "*._target_",
    (Topic.NO_EFFECT, "these belong to rewards that are not used"): "reward_model.* custom_reward_function.* "
    "reward.reward_model.* reward.custom_reward_function.*",
    (Topic.NO_EFFECT, "there is no critic"): "critic.* algorithm.gamma algorithm.lam",
    (Topic.NO_EFFECT, "rewards have no KL term"): "algorithm.kl_penalty algorithm.kl_ctrl.*",
    (Topic.NO_EFFECT, "a reference model is loaded only for a KL term, and is placed for you"): ""
    f"actor_rollout_ref.ref.* {ACTOR}.use_ref",
    (Topic.NO_EFFECT, "the trainer packs, shuffles and shares out sequences in its own way"): ""
    f"*.use_remove_padding {ROLLOUT}.log_prob_* {ACTOR}.*micro_batch_size* {ACTOR}.shuffle "
    "trainer.balance_batch data.val_batch_size",
    (Topic.NO_EFFECT, "these tune only the speed and memory of verl's workers"): f"{ACTOR}.fsdp_config.* "
    f"{ACTOR}.megatron.* {ACTOR}.veomni.* {ACTOR}.torchtitan.* {MODEL}.use_liger *.use_fused_kernels "
    "*.use_torch_compile *.profiler.* global_profiler.* actor_rollout_ref.hybrid_engine",
    (
        Topic.NO_EFFECT,
        "the operator runs vLLM; a sidecar takes options in spec.rollout.sidecar.args",
    ): " ".join(
        f"{ROLLOUT}.{name}"
        for name in (
            *("mode", "agent.num_workers", "enforce_eager", "enable_chunked_prefill", "disable_log_stats"),
            *("max_num_batched_tokens", "max_num_seqs", "max_model_len", "enable_prefix_caching"),
            *("load_format", "engine_kwargs.*", "tp_size_check", "enable_sleep_mode", "layer_name_map.*"),
        )
    ),
    (Topic.NO_EFFECT, "the run has a folder of its own on its volume, and resumes from it"): ""
    "trainer.default_*_dir trainer.local_log_dir trainer.resume_mode trainer.max_critic_ckpt_to_keep",
    (Topic.NO_EFFECT, "the run is named after the file, or by --name"): "trainer.experiment_name",
    (Topic.NO_EFFECT, "the newest episodes are kept on the volume; see spec.episodes.keepTraces"): ""
    "trainer.log_episodes trainer.episode_log_dir trainer.rollout_data_dir trainer.validation_data_dir "
    "trainer.log_val_generations trainer.*generations_to_log_to_wandb*",
}
