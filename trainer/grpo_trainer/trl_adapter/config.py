"""Translates a spec into the settings of TRL, DeepSpeed and PEFT."""

import math
from pathlib import Path

import torch
from peft import LoraConfig
from transformers.utils import is_flash_attn_2_available
from trl import GRPOConfig, SFTConfig

from grpo_api.base import Json
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Lora
from grpo_trainer.core.errors import RunFailure

_WEEK_SECONDS = 7 * 86400


def deepspeed_config(spec: LanguageRunSpec) -> Json | None:
    training, on_gpu = spec.training, spec.workers.gpus > 0
    if training.sharding == "DDP":
        return None
    zero: Json = {"stage": 2, "overlap_comm": on_gpu}
    if training.sharding == "ZeRO3":
        sized_by_model = (
            "reduce_bucket_size",
            "stage3_prefetch_bucket_size",
            "stage3_param_persistence_threshold",
        )
        zero |= {"stage": 3, **dict.fromkeys(sized_by_model, "auto")}
    to_cpu = {"device": "cpu", "pin_memory": on_gpu}
    if training.offload != "None":
        zero["offload_optimizer"] = to_cpu
    if training.offload == "OptimizerAndParameters":
        zero["offload_param"] = dict(to_cpu)
    # Accelerate puts DeepSpeed's CPU Adam in the place of an offloaded optimiser, even of SGD or Adafactor.
    assert isinstance(spec, GRPORunSpec | SFTRunSpec)
    is_adamw = spec.trainer_args.optim in (None, "adamw_torch", "adamw_torch_fused")
    from_trainer = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": spec.dtype == "bfloat16"},
        "fp16": {"enabled": spec.dtype == "float16"},
        "gradient_clipping": "auto",
        # DeepSpeed's own CPU Adam is compiled on first use, and only the GPU image has a compiler.
        "zero_force_ds_cpu_optimizer": on_gpu and is_adamw,
        **dict.fromkeys(from_trainer, "auto"),
    }


def lora_config(lora: Lora | None) -> LoraConfig | None:
    return lora and LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
    )


def _model_arguments(spec: LanguageRunSpec, *, has_flash_attention: bool) -> Json:
    # An update of 1e-6 vanishes when it is added to a 16-bit weight. DeepSpeed keeps float32 copies and PEFT
    # keeps adapters in float32; plain DDP has neither, so it loads float32 and computes under autocast.
    needs_master_weights = spec.training.sharding == "DDP" and spec.training.lora is None
    can_flash = has_flash_attention and spec.workers.gpus > 0 and spec.dtype != "float32"
    return {
        "dtype": "float32" if needs_master_weights else spec.dtype,
        "attn_implementation": spec.model.attention or ("flash_attention_2" if can_flash else "sdpa"),
        # TRL would otherwise spread the model of a lone process over every device that it sees.
        "device_map": None,
    }


def _grpo_arguments(spec: GRPORunSpec) -> Json:
    algorithm, rollout = spec.algorithm, spec.rollout
    return {
        "num_completions_to_print": 1,
        # TRL's default weighs whole sequences, and a product of many ratios leaves a long one little weight.
        "vllm_importance_sampling_mode": "token_truncate",
        **spec.trainer_args.to_json(),
        "chat_template_kwargs": spec.model.chat_template_args,
        "num_generations": algorithm.generations,
        "num_iterations": algorithm.iterations,
        "loss_type": algorithm.loss,
        "beta": algorithm.beta,
        "epsilon": algorithm.epsilon,
        "epsilon_high": algorithm.epsilon_high,
        "scale_rewards": algorithm.scale_rewards,
        "mask_truncated_completions": algorithm.mask_truncated,
        "reward_weights": [reward.weight for reward in spec.rewards],
        "max_completion_length": rollout.max_completion_tokens,
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
        "top_k": rollout.top_k,
        "min_p": rollout.min_p or None,
        "repetition_penalty": rollout.repetition_penalty,
        "use_vllm": spec.engine == "Colocated",
        "vllm_mode": "colocate",
        "vllm_tensor_parallel_size": rollout.tensor_parallel,
        "vllm_gpu_memory_utilization": rollout.gpu_memory_utilization or 0.3,
        "vllm_max_model_length": spec.max_sequence_tokens,
        "log_completions": spec.logging.completions,
        **(_episode_arguments(spec) if spec.has_episodes else {}),
    }


def _episode_arguments(spec: GRPORunSpec) -> Json:
    """TRL forms no batch of its own. It checks that it could, and lets a Colocated vLLM hold one."""
    pairs = math.ceil(spec.episodes.max_concurrent / spec.training.per_device_batch_size / 2)
    return {
        "num_generations": 2,
        "steps_per_generation": 2 * pairs,
        "reward_weights": None,
        "router_aux_loss_coef": 0.0,
    }


def _sft_arguments(spec: SFTRunSpec) -> Json:
    return {
        # Ranks wait in a collective while the first tokenises. A real hang is a stall, and is ended as one.
        "ddp_timeout": _WEEK_SECONDS,
        **spec.trainer_args.to_json(),
        "max_length": spec.sequences.max_tokens,
        "packing": spec.sequences.packing,
    }


def trl_arguments(spec: LanguageRunSpec, name: str, run_dir: Path, *, has_flash_attention: bool) -> Json:
    """The keywords of GRPOConfig or SFTConfig."""
    assert isinstance(spec, GRPORunSpec | SFTRunSpec)
    training, on_gpu = spec.training, spec.workers.gpus > 0
    chosen = _sft_arguments(spec) if isinstance(spec, SFTRunSpec) else _grpo_arguments(spec)
    defaults = {
        "run_name": name,
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "log_on_each_node": False,
    }
    model_arguments = _model_arguments(spec, has_flash_attention=has_flash_attention)
    trackers = {"tensorboard": spec.logging.tensorboard, "wandb": spec.logging.wandb}
    return {
        **defaults,
        **chosen,
        "model_init_kwargs": model_arguments | chosen.get("model_init_kwargs", {}),
        "trust_remote_code": spec.model.trust_remote_code,
        "output_dir": str(run_dir),
        "use_cpu": not on_gpu,
        "bf16": spec.dtype == "bfloat16",
        "fp16": spec.dtype == "float16",
        "deepspeed": deepspeed_config(spec),
        "learning_rate": training.learning_rate,
        "lr_scheduler_type": training.scheduler,
        "lr_scheduler_kwargs": training.scheduler_args,
        "warmup_steps": training.warmup_steps or training.warmup_ratio,
        "weight_decay": training.weight_decay,
        "max_grad_norm": training.max_grad_norm,
        "per_device_train_batch_size": training.per_device_batch_size,
        "gradient_accumulation_steps": training.gradient_accumulation_steps,
        "num_train_epochs": training.epochs or 1,
        "max_steps": training.max_steps or -1,
        "gradient_checkpointing": training.gradient_checkpointing,
        "seed": training.seed,
        "report_to": [tracker for tracker, is_on in trackers.items() if is_on],
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "save_strategy": "no",  # the trainer decides, since a save must wait for the end of a batch
    }


def _has_flash_attention() -> bool:
    """Transformers checks only that it is installed. Its kernels refuse a GPU older than Ampere."""
    return is_flash_attn_2_available() and torch.cuda.get_device_capability() >= (8, 0)


def trl_config(spec: LanguageRunSpec, name: str, run_dir: Path) -> GRPOConfig | SFTConfig:
    """Joins the other ranks, as a side effect of TRL's."""
    try:
        return (SFTConfig if isinstance(spec, SFTRunSpec) else GRPOConfig)(
            **trl_arguments(spec, name, run_dir, has_flash_attention=_has_flash_attention())
        )
    except (TypeError, ValueError) as error:
        raise RunFailure("InvalidSpec", f"TRL refuses the settings: {error}") from error
