"""The learner's settings, and how they follow from a spec."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

import torch
from peft import LoraConfig
from transformers import TrainingArguments

from grpo_api.base import Json
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.retired_args import retired_in
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Lora
from grpo_trainer.learner.fsdp import Fsdp

_WEEK_SECONDS = 7 * 86400


@dataclass(frozen=True)
class LearnerConfig:
    """What is trained, and with which optimiser, precision and sharding."""

    arguments: Json
    """The keywords of Transformers' TrainingArguments or, for an SFTRun, of TRL's SFTConfig."""
    model_arguments: Json
    """The keywords of `from_pretrained`."""
    lora: LoraConfig | None
    kind: Literal["Policy", "Supervised"]
    disables_dropout: bool = False
    router_loss_weight: float | None = None
    """None leaves it to the model's own configuration."""
    fsdp: Fsdp | None = None


def deepspeed_config(spec: GRPORunSpec | SFTRunSpec) -> Json | None:
    training, on_gpu = spec.training, spec.workers.gpus > 0
    if not training.uses_deepspeed:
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
    is_adamw = spec.trainer_args.optim in (None, "adamw_torch", "adamw_torch_fused")
    from_arguments = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {
        "zero_optimization": zero,
        "bf16": {"enabled": spec.dtype == "bfloat16"},
        "fp16": {"enabled": spec.dtype == "float16"},
        "gradient_clipping": "auto",
        "zero_allow_untested_optimizer": True,
        # DeepSpeed's own CPU Adam is compiled on first use, and only the GPU image has a compiler.
        "zero_force_ds_cpu_optimizer": on_gpu and is_adamw,
        **dict.fromkeys(from_arguments, "auto"),
    }


def _fsdp(spec: LanguageRunSpec) -> Fsdp | None:
    training, workers = spec.training, spec.workers
    if training.sharding != "FSDP2":
        return None
    replicas = training.replicas_on(workers.nodes)
    return Fsdp(
        replicas, workers.world_size // replicas, getattr(torch, spec.dtype), training.offload != "None"
    )


def lora_config(lora: Lora | None) -> LoraConfig | None:
    if lora is None:
        return None
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules or "all-linear",
    )


def _model_arguments(spec: LanguageRunSpec, *, has_flash_attention: bool) -> Json:
    # An update of 1e-6 vanishes when it is added to a 16-bit weight. DeepSpeed keeps float32 copies and PEFT
    # keeps adapters in float32; DDP and FSDP2 have neither, so they load float32 and compute in 16 bits.
    needs_master_weights = not spec.training.uses_deepspeed and spec.training.lora is None
    can_flash = has_flash_attention and spec.workers.gpus > 0 and spec.dtype != "float32"
    return {
        "dtype": "float32" if needs_master_weights else spec.dtype,
        "attn_implementation": spec.model.attention or ("flash_attention_2" if can_flash else "sdpa"),
        "trust_remote_code": spec.model.trust_remote_code,
        # TRL's loader would otherwise spread the model of a lone process over every device that it sees.
        "device_map": None,
    }


def _chosen_arguments(spec: GRPORunSpec | SFTRunSpec) -> Json:
    """The part of `trainerArgs` that belongs here. A GRPORun's other keys are for its loss and sampler."""
    given = spec.trainer_args.to_json()
    for retired in retired_in(spec):  # Transformers would still act on some, or refuse them
        del given[retired.key]
    if isinstance(spec, GRPORunSpec):
        return {field.name: given[field.name] for field in fields(TrainingArguments) if field.name in given}
    return {
        # Ranks wait in a collective while the first tokenises. A real hang is a stall, and is ended as one.
        "ddp_timeout": _WEEK_SECONDS,
        **given,
        "max_length": spec.sequences.max_tokens,
        "packing": spec.sequences.packing,
    }


def learner_config(
    spec: GRPORunSpec | SFTRunSpec, run_dir: Path, *, has_flash_attention: bool
) -> LearnerConfig:
    training, given = spec.training, spec.trainer_args
    arguments = {
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "log_on_each_node": False,
        **_chosen_arguments(spec),
        "output_dir": str(run_dir),
        "use_cpu": spec.workers.gpus == 0,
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
        "gradient_checkpointing": training.gradient_checkpointing,
        "seed": training.seed,
        "report_to": [],
    }
    model = _model_arguments(spec, has_flash_attention=has_flash_attention) | (given.model_init_kwargs or {})
    lora, router, fsdp = lora_config(training.lora), given.router_aux_loss_coef, _fsdp(spec)
    if isinstance(spec, SFTRunSpec):
        return LearnerConfig(arguments, model, lora, "Supervised", False, router, fsdp)
    if spec.has_episodes:  # they have no router's loss unless they ask for one
        router = router or 0.0
    disables_dropout = bool(spec.trainer_args.disable_dropout)
    return LearnerConfig(arguments, model, lora, "Policy", disables_dropout, router, fsdp)
