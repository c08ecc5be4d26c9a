"""Where each key of a recipe goes, or why it goes nowhere."""

from grpo_api.managed_args import UNREAD_BY_GRPO
from grpo_cli.importing.notes import Topic

SHARED_FIELDS = {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "attn_implementation": "model.attention",
    "chat_template": "model.chatTemplate",
    "trust_remote_code": "model.trustRemoteCode",
    "learning_rate": "training.learningRate",
    "lr_scheduler_type": "training.scheduler",
    "lr_scheduler_kwargs": "training.schedulerArgs",
    "warmup_ratio": "training.warmupRatio",
    "weight_decay": "training.weightDecay",
    "max_grad_norm": "training.maxGradNorm",
    "per_device_train_batch_size": "training.perDeviceBatchSize",
    "gradient_accumulation_steps": "training.gradientAccumulationSteps",
    "gradient_checkpointing": "training.gradientCheckpointing",
    "seed": "training.seed",
}
GRPO_FIELDS = {
    "chat_template_kwargs": "model.chatTemplateArgs",
    "system_prompt": "dataset.systemPrompt",
    "dataset_prompt_column": "dataset.promptColumn",
    "max_prompt_length": "dataset.maxPromptTokens",
    "num_generations": "algorithm.generations",
    "num_iterations": "algorithm.iterations",
    "loss_type": "algorithm.loss",
    "beta": "algorithm.beta",
    "epsilon": "algorithm.epsilon",
    "epsilon_high": "algorithm.epsilonHigh",
    "mask_truncated_completions": "algorithm.maskTruncated",
    "max_completion_length": "rollout.maxCompletionTokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.topP",
    "top_k": "rollout.topK",
    "min_p": "rollout.minP",
    "repetition_penalty": "rollout.repetitionPenalty",
    "log_completions": "logging.completions",
    "vllm_guided_decoding_regex": "trainerArgs.vllm_structured_outputs_regex",
    "use_transformers_paged": "trainerArgs.use_transformers_continuous_batching",
    "vllm_importance_sampling_cap": "trainerArgs.vllm_importance_sampling_clip_max",
    "wandb_log_unique_prompts": "trainerArgs.log_unique_prompts",
}
SFT_FIELDS = {
    "max_length": "sequences.maxTokens",
    "max_seq_length": "sequences.maxTokens",
    "packing": "sequences.packing",
    "use_liger_kernel": "trainerArgs.use_liger_kernel",
    "use_liger": "trainerArgs.use_liger_kernel",
    "dataset_text_field": "dataset.textColumn",
}
HUB_DATASET_FIELDS = {"dataset_config": "dataset.config", "dataset_train_split": "dataset.split"}
LORA_FIELDS = {
    "lora_r": "training.lora.rank",
    "lora_alpha": "training.lora.alpha",
    "lora_dropout": "training.lora.dropout",
    "lora_target_modules": "training.lora.targetModules",
}

# Switches that change what is learned, and that we lack. They matter only when they are on.
LACKING = {
    "load_in_4bit load_in_8bit": "there is no quantised training, so the weights take more memory",
    "use_dora use_rslora lora_modules_to_save lora_target_parameters": "only plain LoRA is trained",
    "do_eval eval_on_start load_best_model_at_end": "nothing is evaluated during training; a `custom` entry "
    "in spec.benchmarks scores each export on held-out data",
    "auto_find_batch_size group_by_length": "the batch keeps its size and a random order",
    "resume_from_checkpoint": "the run starts from the model; name an exported one in model_name_or_path",
    "use_liger_loss": "TRL no longer has Liger's GRPO loss; the usual one computes the same in more memory",
    "dataset_kwargs chat_template_path": "data is prepared as spec.dataset and spec.model.chatTemplate say",
}
LEFT_OUT = {
    **{(Topic.NO_EFFECT, reason): names for reason, names in UNREAD_BY_GRPO.items()},
    (Topic.TO_DO, "variables are not copied, as they may be secrets; put them in spec.workers.env"): "env",
    (Topic.DIFFERS, "--gpus sets the processes"): "use_cpu no_cuda cpu",
    (Topic.DIFFERS, "open-r1 reads only dataset_config; use that to choose a subset"): "dataset_configs",
    (Topic.NO_EFFECT, "the run has a folder of its own on its volume, and resumes from it"): "output_dir "
    "overwrite_output_dir logging_dir save_only_model save_on_each_node save_safetensors "
    "enable_jit_checkpoint",
    (Topic.NO_EFFECT, "every step is logged"): "logging_steps logging_strategy logging_first_step "
    "logging_nan_inf_filter disable_tqdm",
    (Topic.NO_EFFECT, "the trainer has no evaluation set"): "do_eval do_predict eval_strategy "
    "evaluation_strategy eval_steps eval_on_start eval_delay eval_accumulation_steps eval_packing "
    "per_device_eval_batch_size dataset_test_split metric_for_best_model greater_is_better "
    "load_best_model_at_end bf16_full_eval fp16_full_eval batch_eval_metrics eval_do_concat_batches "
    "eval_use_gather_object include_for_metrics num_generations_eval prediction_loss_only",
    (Topic.NO_EFFECT, "Jobs beside training publish every export, if spec.hub.repo is set"): "hub_strategy "
    "hub_always_push log_completions_hub_repo",
    (Topic.NO_EFFECT, "the operator places vLLM, and sizes it from the lengths and the dtype"): "vllm_device "
    "vllm_dtype vllm_max_model_len vllm_max_model_length vllm_enable_prefix_caching vllm_server_host "
    "vllm_server_port vllm_server_timeout vllm_server_base_url vllm_group_port",
    (Topic.NO_EFFECT, "options of vLLM go in spec.rollout.sidecar.args"): "vllm_enforce_eager",
    (Topic.NO_EFFECT, "the operator sets up the processes"): "do_train local_rank ddp_backend "
    "ignore_bias_buffers parallelism_config fsdp_config machine_rank main_process_ip main_process_port "
    "gpu_ids rdzv_backend same_network zero3_init_flag zero3_save_16bit_model use_deepspeed "
    "use_fsdp multi_gpu",
    (Topic.NO_EFFECT, "the trainer prepares the data in its own way"): "remove_unused_columns "
    "dataset_num_proc dataset_batch_size num_of_sequences chars_per_token preprocessing_num_workers "
    "length_column_name",
    (Topic.NO_EFFECT, "these belong to features that are not used"): "bnb_4bit_quant_type "
    "use_bnb_nested_quant bnb_4bit_quant_storage lora_task_type gradient_checkpointing_use_reentrant",
}
