"""Options of TRL that `trainerArgs` does not take, each with what to do instead."""

_FIELDS = {
    "beta": "algorithm.beta",
    "bf16": "model.dtype",
    "chat_template_kwargs": "model.chatTemplateArgs",
    "deepspeed": "training.sharding",
    "epsilon": "algorithm.epsilon",
    "epsilon_high": "algorithm.epsilonHigh",
    "fp16": "model.dtype",
    "fsdp": "training.sharding",
    "fsdp_config": "training.sharding",
    "generation_batch_size": "trainerArgs.steps_per_generation",
    "gradient_accumulation_steps": "training.gradientAccumulationSteps",
    "gradient_checkpointing": "training.gradientCheckpointing",
    "learning_rate": "training.learningRate",
    "log_completions": "logging.completions",
    "loss_type": "algorithm.loss",
    "lr_scheduler_kwargs": "training.schedulerArgs",
    "lr_scheduler_type": "training.scheduler",
    "mask_truncated_completions": "algorithm.maskTruncated",
    "max_completion_length": "rollout.maxCompletionTokens",
    "max_grad_norm": "training.maxGradNorm",
    "max_steps": "training.maxSteps",
    "min_p": "rollout.minP",
    "num_generations": "algorithm.generations",
    "num_iterations": "algorithm.iterations",
    "num_train_epochs": "training.epochs",
    "output_dir": "storage",
    "per_device_train_batch_size": "training.perDeviceBatchSize",
    "repetition_penalty": "rollout.repetitionPenalty",
    "report_to": "logging",
    "reward_weights": "rewards[].weight",
    "scale_rewards": "algorithm.scaleRewards",
    "seed": "training.seed",
    "temperature": "rollout.temperature",
    "top_k": "rollout.topK",
    "top_p": "rollout.topP",
    "trust_remote_code": "model.trustRemoteCode",
    "use_cpu": "workers.gpus",
    "use_vllm": "rollout.engine",
    "vllm_importance_sampling_cap": "trainerArgs.vllm_importance_sampling_clip_max",
    "vllm_gpu_memory_utilization": "rollout.gpuMemoryUtilization",
    "vllm_max_model_length": "dataset.maxPromptTokens",
    "vllm_mode": "rollout.engine",
    "vllm_tensor_parallel_size": "rollout.tensorParallel",
    "warmup_steps": "training.warmupSteps",
    "weight_decay": "training.weightDecay",
}
_REASONS = {
    "the run saves and resumes by itself; see spec.checkpoints": "enable_jit_checkpoint "
    "resume_from_checkpoint save_on_each_node save_only_model save_steps save_strategy save_total_limit",
    "the trainer holds no write token, so it uploads nothing; see spec.hub": "hub_always_push hub_model_id "
    "hub_private_repo hub_revision hub_strategy hub_token log_completions_hub_repo project push_to_hub "
    "trackio_bucket_id trackio_space_id trackio_static_space_id",
    "the trainer has no evaluation set; remove it": "batch_eval_metrics bf16_full_eval do_eval do_predict "
    "eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_steps eval_strategy "
    "eval_use_gather_object fp16_full_eval greater_is_better include_for_metrics load_best_model_at_end "
    "metric_for_best_model num_generations_eval per_device_eval_batch_size prediction_loss_only",
    "the operator sets up the processes and their addresses; remove it": "ddp_backend do_train "
    "local_rank parallelism_config vllm_group_port vllm_server_base_url vllm_server_host "
    "vllm_server_port vllm_server_timeout",
    "the status needs the metrics of every step; remove it": "disable_tqdm logging_first_step "
    "logging_nan_inf_filter logging_steps logging_strategy",
    "the trainer cannot use it; remove it": "auto_find_batch_size length_column_name remove_unused_columns "
    "train_sampling_strategy use_transformers_paged",
}
# An SFTRun takes those of them that SFTConfig has.
UNREAD_BY_GRPO = {
    "a GRPORun orders and reads its prompts by itself, from training.seed": "data_seed dataloader_drop_last "
    "dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers "
    "dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor",
    "GRPO's loss has no labels, and counts its tokens by itself": "average_tokens_across_devices "
    "include_num_input_tokens_seen label_names label_smoothing_factor",
    "single answers have no tools and no images": "log_multimodal max_tool_calling_iterations",
}

_SHARED = {name: f"set spec.{field} instead" for name, field in _FIELDS.items()} | {
    name: reason for reason, names in _REASONS.items() for name in names.split()
}
MANAGED_ARGS = _SHARED | {
    name: f"has no effect, since {reason}; remove it"
    for reason, names in UNREAD_BY_GRPO.items()
    for name in names.split()
}

# Options of earlier versions of TRL, whose nearest name today means something else.
FORMER_ARGS = {"max_prompt_length": "set spec.dataset.maxPromptTokens instead"}

_SFT_FIELDS = {
    "chat_template_path": "model.chatTemplate",
    "dataset_kwargs": "dataset",
    "dataset_text_field": "dataset.textColumn",
    "max_length": "sequences.maxTokens",
    "packing": "sequences.packing",
}
MANAGED_SFT_ARGS = (
    {
        name: advice
        for name, advice in _SHARED.items()
        if not _FIELDS.get(name, "").startswith(("algorithm", "rollout", "rewards", "dataset", "trainerArgs"))
    }
    | {name: f"set spec.{field} instead" for name, field in _SFT_FIELDS.items()}
    | {"eval_packing": MANAGED_ARGS["do_eval"]}
    | {"pad_token": "TRL is removing it, and pads with the tokenizer's pad token or end token; remove it"}
)
