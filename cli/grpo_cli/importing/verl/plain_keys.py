"""The keys that verl reads when it runs by itself, beyond those that RAGEN and rLLM share with it."""

from typing import Any

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl import keys as shared
from grpo_cli.importing.verl.draft import Upstream
from grpo_cli.importing.verl.keys import (
    ACTOR,
    CORRECTION,
    MODEL,
    OPTIM,
    OPTIM_OVERRIDES,
    ROLLOUT,
    VALIDATION,
    below,
)

FILTER = "algorithm.filter_groups"
MEGATRON_LAYERS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")

_OWN_FLOW = "agent loops do not run here; remove this, and see docs/reference/agents.md for workflows"
_OWN_TOOLS = "verl's tools do not run here; remove this, and see docs/guides/tools.md for ours"
_OWN_DATA = "this code does not run here; write the rows that it gives to a Parquet file, and remove this"
_OWN_MANAGER = "a manager of your own does not run here; name its reward in custom_reward_function"
_OWN_SANDBOX = "Sandbox Fusion is not called; remove it, and see docs/reference/code-tests.md"
REFUSED: dict[str, tuple[Any, str]] = {
    f"{ROLLOUT}.multi_turn.enable": (False, _OWN_TOOLS),
    f"{ROLLOUT}.agent.default_agent_loop": ("single_turn_agent", _OWN_FLOW),
    f"{ROLLOUT}.agent.agent_loop_config_path": (None, _OWN_FLOW),
    f"{ACTOR}.policy_loss.loss_mode": (
        "vanilla",
        "only the clipped loss is carried over; set it to vanilla, and see spec.algorithm.loss for others",
    ),
    "algorithm.use_kl_in_reward": (
        False,
        f"rewards have no KL term here; turn it off, and put one in the loss with {ACTOR}.use_kl_loss",
    ),
    "data.custom_cls.path": (None, _OWN_DATA),
    "data.function_tool_path": (None, _OWN_TOOLS),
    f"{ROLLOUT}.multi_turn.function_tool_path": (None, _OWN_TOOLS),
    "data.datagen.path": (None, _OWN_DATA),
    "data.reward_fn_key": ("data_source", "a reward reads data_source; rename the column, and remove this"),
    "distillation.enabled": (False, "there is no teacher here; turn it off"),
    "reward_manager.module.path": (None, _OWN_MANAGER),
    "reward.reward_manager.module.path": (None, _OWN_MANAGER),
    "reward_model.reward_loop_module_path": (None, _OWN_MANAGER),
    **{f"{parent}sandbox_fusion.url": (None, _OWN_SANDBOX) for parent in ("", "reward_model.", "reward.")},
}
"""Without these features a run would learn something else. Each has its off value, and the fix."""

_DEFAULTS = {
    f"{VALIDATION}.do_sample": False,
    **below("data", train_files=None, val_files=None, prompt_key="prompt", shuffle=True, seed=None),
    **below("data", train_batch_size=1024, gen_batch_size=None, max_prompt_length=512),
    **below("data", max_response_length=512, filter_overlong_prompts=False, truncation="error"),
    **below("data", val_max_samples=-1, apply_chat_template_kwargs=None),
    **below(FILTER, enable=False, metric="reward", max_num_gen_batches=0),
    **below(f"{MODEL}.lora", rank=0, alpha=32),
    **below(OPTIM, clip_grad=1, lr_decay_style=None),
    **below("reward.custom_reward_function", path=None, name=None),
    **below(CORRECTION, rollout_is=None, rollout_is_threshold=None),
    **dict.fromkeys(REFUSED),
}

_OWN_TOKENIZER = (None, "the model's own tokenizer and config are used")
_CORRECTION = (None, "not carried over; spec.trainerArgs.vllm_importance_sampling_correction is ours")
_NO_REJECTION = (None, "nothing is rejected for its gap to vLLM's probabilities")
_NO_REPLAY = ("disabled", "experts are chosen afresh in the update")
_NO_QAT = (False, "training is not quantised")
_FULL_PRECISION = (("fp32", "float32"), "trained weights, their gradients and the optimiser are in float32")
_WHOLE_RUN = "the rate rises from 0, and decays over all the steps that are left"
_PLAIN_LORA = "the adapters are plain LoRA, with PEFT's usual start and dropout"
_OTHER_WEIGHTS = (None, f"the weights come from {MODEL}.path; convert these, if they are others")
_NEW_REPLIES = (False, "every batch is generated anew")
_LACKING: dict[str, tuple[Any, str]] = {
    "data.train_max_samples": (-1, "all rows are trained on; write fewer to the file"),
    **dict.fromkeys(
        ["data.sampler.class_path", "trainer.v1.sampler.custom_sampler.path"],
        (None, "this sampler does not run here, so rows come in the usual order"),
    ),
    **dict.fromkeys(["data.tokenizer", f"{MODEL}.tokenizer_path", f"{MODEL}.hf_config_path"], _OWN_TOKENIZER),
    f"{MODEL}.external_lib": (None, "this module is not imported"),
    **dict.fromkeys(
        [f"{MODEL}.exclude_modules", f"{MODEL}.lora.exclude_modules"],
        ([], "none is excluded; list the rest in spec.training.lora.targetModules"),
    ),
    f"{ACTOR}.loss_scale_factor": (None, "dr_grpo divides by the longest completion"),
    f"{ACTOR}.use_token_level_loss": (True, "loss_agg_mode decides how the loss is averaged"),
    **{f"{ACTOR}{part}.router_replay.mode": _NO_REPLAY for part in ("", ".megatron", ".veomni")},
    **{f"{ACTOR}{part}.qat.enable": _NO_QAT for part in ("", ".fsdp_config", ".megatron")},
    f"{ACTOR}.fsdp_config.model_dtype": _FULL_PRECISION,
    **{f"{OPTIM}.{state}_dtype": _FULL_PRECISION for state in ("main_grads", "exp_avg", "exp_avg_sq")},
    f"{ACTOR}.megatron.dist_checkpointing_path": _OTHER_WEIGHTS,
    f"{ACTOR}.veomni.load_checkpoint_path": _OTHER_WEIGHTS,
    f"{ACTOR}.load_weight": (True, "the model's weights are always loaded"),
    # Megatron's adam decays weights as AdamW does.
    f"{OPTIM}.optimizer": (("AdamW", "adamw", "adam"), "AdamW is used"),
    f"{OPTIM}.name": ("AdamW", "AdamW is used"),
    OPTIM_OVERRIDES: (None, "not passed on; AdamW has only the settings that the manifest shows"),
    f"{OPTIM}.num_cycles": (0.5, "a cosine schedule falls once"),
    **below(OPTIM, lr_warmup_init=(0, _WHOLE_RUN), lr_start=(0, _WHOLE_RUN)),
    **below(OPTIM, lr_decay_steps=(None, _WHOLE_RUN), lr_decay_ratio=(1, _WHOLE_RUN)),
    f"{OPTIM}.zero_indexed_step": (True, "the schedule counts steps from 0"),
    **below(f"{MODEL}.lora", type=("lora", _PLAIN_LORA), dropout_position=("pre", _PLAIN_LORA)),
    **below(f"{MODEL}.lora", lora_A_init_method=("xavier", _PLAIN_LORA)),
    **below(f"{MODEL}.lora", lora_B_init_method=("zero", _PLAIN_LORA)),
    f"{MODEL}.lora.adapter_path": shared.LACKING[f"{MODEL}.lora_adapter_path"],
    f"{MODEL}.lora.freeze_language_model": (True, "only the adapters are trained"),
    **{
        f"{ROLLOUT}.engine_kwargs.vllm.{name}": (None, "vLLM runs the model as the trainer has it")
        for name in ("hf_overrides", "override_generation_config", "quantization", "kv_cache_dtype")
    },
    f"{ROLLOUT}.max_model_len": (None, "only the limits on the prompt and on the response hold"),
    f"{ROLLOUT}.use_fire_sampling": (False, "every token is sampled at one temperature"),
    f"{ROLLOUT}.skip_rollout": _NEW_REPLIES,
    **{f"skip.{name}.enable": _NEW_REPLIES for name in ("rollout", "rollout_tq", "async_rollout")},
    f"{ROLLOUT}.do_sample": (True, "training always samples"),
    f"{ROLLOUT}.quantization": (None, "vLLM's copy of the model is not quantised"),
    f"{ROLLOUT}.over_sample_rate": (0, "every reply is waited for"),
    **dict.fromkeys([f"{CORRECTION}.rollout_is", "algorithm.rollout_is_threshold"], _CORRECTION),
    **below(CORRECTION, rollout_rs=_NO_REJECTION, rollout_token_veto_threshold=_NO_REJECTION),
    f"{ACTOR}.tis_imp_ratio_cap": (-1, _CORRECTION[1]),
    f"{CORRECTION}.rollout_is_batch_normalize": (False, "importance weights are not divided by their mean"),
    f"{CORRECTION}.bypass_mode": (False, "the trainer computes the old probabilities itself"),
    f"{MODEL}.mtp.enable": (False, "heads that predict further tokens are not trained"),
    "trainer.v1.trainer_mode": ("sync", "generating and training take turns; see spec.rollout.overlap"),
    "algorithm.use_pf_ppo": (False, "samples are not drawn again by their rewards"),
}


def _names(section: str, names: str) -> str:
    return " ".join(f"{section}.{name}" for name in names.split())


_LEFT_OUT = {
    (Topic.DIFFERS, "only text is trained on, so images, videos and sound in the rows are not shown"): ""
    f"data.image_key data.video_key data.audio_key data.image_patch_size {ACTOR}.freeze_vision_tower",
    (Topic.DIFFERS, "the model's config is used as it is; change a copy of the model"): ""
    f"{MODEL}.override_config.*",
    (Topic.NO_EFFECT, "these belong to features that are off, or not carried over"): " ".join(
        [
            _names(ROLLOUT, "multi_turn.* agent.* quantization_config_file enable_rollout_routing_replay"),
            _names(ACTOR, "policy_loss.* router_replay.* qat.* tau_pos tau_neg optim.muon_* optim.lr_wsd_*"),
            _names(ROLLOUT, "mtp qat"),
            _names("algorithm", "rollout_correction.* rollout_is* pf_ppo.* filter_groups.*"),
            _names("data", "custom_cls.* datagen.* sampler.* tool_config_path"),
            f"{MODEL}.mtp.* distillation.* reward_manager.* *sandbox_fusion.* reward.reward_manager.*",
        ]
    ),
    (Topic.NO_EFFECT, "the trainer reads and prepares rows in its own way"): _names(
        "data",
        "return_* use_shm dataloader_num_workers filter_overlong_prompts_workers validation_shuffle "
        "trust_remote_code",
    ),
    (Topic.NO_EFFECT, "these steer only verl's own workers, logs and saves"): " ".join(
        [
            _names(MODEL, "use_shm enable_activation_offload fused_kernel_options.*"),
            _names(ACTOR, "checkpoint.* rollout_n data_loader_seed calculate_entropy entropy_checkpointing"),
            _names(ACTOR, "entropy_from_logits_* optim.total_training_steps optim.optimizer_impl"),
            _names(
                OPTIM,
                "use_precision_aware_optimizer use_layer_wise_* use_checkpoint_opt_* weight_decay_incr_style",
            ),
            _names(f"{MODEL}.lora", "merge dtype a2a_experimental freeze_vision_*"),
            _names(ROLLOUT, "cudagraph_capture_sizes *_parallel_size layered_summon multi_stage_wake_up"),
            _names(ROLLOUT, "calculate_log_probs update_weights_* checkpoint_engine.* trace.* prometheus.*"),
            _names(ROLLOUT, "skip_* prompt_length nnodes n_gpus_per_node seed full_determinism"),
            _names(ROLLOUT, "logprobs_mode scheduling_policy disaggregation.* moe_load_balance_*"),
            _names(ACTOR, "calculate_sum_pi_squared use_prefix_grouper pad_to_length"),
            f"{MODEL}.tiled_mlp.* trainer.use_v1 trainer.v1.* skip.* reward.num_workers",
            _names("trainer", "device esi_redundant_time del_local_ckpt_after_load use_legacy_worker_impl"),
            "trainer.ray_wait_* actor_rollout_ref.nccl_timeout transfer_queue.* model_engine",
        ]
    ),
}

VERL = Upstream(
    "verl",
    ("dapo_trainer", "dapo_megatron_trainer"),
    shared.DEFAULTS | _DEFAULTS,
    shared.LACKING | _LACKING,
    shared.LEFT_OUT | _LEFT_OUT,
)
