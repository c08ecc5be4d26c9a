"""Makes the optimiser and the schedule of its learning rate, as Transformers' Trainer would."""

import logging
from dataclasses import fields
from typing import Any

import torch
from transformers import Trainer, get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

from grpo_trainer.core.errors import RunFailure

logger = logging.getLogger(__name__)

_WITHOUT_OPTIM_ARGS = ("adafactor", "adamw_torch", "adamw_torch_fused")
_NOT_DECAYED = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


def make_optimizer(model: Any, arguments: Any) -> Any:
    """A checkpoint's state is matched by position, so the groups and their parameters keep this order."""
    decayed = set(get_parameter_names(model, [torch.nn.LayerNorm], _NOT_DECAYED))
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [each for name, each in trained if name in decayed],
            "weight_decay": arguments.weight_decay,
        },
        {"params": [each for name, each in trained if name not in decayed], "weight_decay": 0.0},
    ]
    try:
        kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    except (ImportError, ValueError) as error:  # a missing package is either
        raise RunFailure(
            "InvalidSpec",
            f"spec.trainerArgs.optim: {arguments.optim.value} cannot be set up: {error}. "
            "If it needs a package, name an image that has it in spec.workers.image. "
            "Otherwise check trainerArgs.optim_args.",
        ) from error
    _warn_of_unread(arguments, options)
    if kind.__module__.startswith("bitsandbytes") and options.get("optim_bits") == 8:
        _keep_embeddings_in_32_bits(model)
    return kind(groups, **options)


def _warn_of_unread(arguments: Any, options: dict[str, Any]) -> None:
    """Transformers hands an optimiser only the settings that it knows for that one."""
    usual = {field.name: field.default for field in fields(arguments)}
    becomes = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
    unread = [
        key
        for key, option in becomes.items()
        if getattr(arguments, key) != usual[key] and option not in options
    ]
    if arguments.optim_args and arguments.optim.value in _WITHOUT_OPTIM_ARGS:
        unread.append("optim_args")
    for key in unread:
        logger.warning("spec.trainerArgs.%s has no effect with the optimiser %s", key, arguments.optim.value)


def _keep_embeddings_in_32_bits(model: Any) -> None:
    """Their sparse gradients make 8-bit statistics unstable."""
    from bitsandbytes.optim import GlobalOptimManager

    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})


def make_scheduler(optimizer: Any, arguments: Any, total_steps: int) -> Any:
    return get_scheduler(
        arguments.lr_scheduler_type,
        optimizer=optimizer,
        num_warmup_steps=arguments.get_warmup_steps(total_steps),
        num_training_steps=total_steps,
        scheduler_specific_kwargs=arguments.lr_scheduler_kwargs,
    )


def adopt_learning_rate(scheduler: Any, rate: float) -> None:
    """Another run's checkpoint brings back the rate that it was trained with, whatever the spec says."""
    groups = scheduler.optimizer.param_groups
    for group, shape in zip(groups, scheduler.lr_lambdas, strict=True):
        group |= {"initial_lr": rate, "lr": rate * shape(scheduler.last_epoch)}
    scheduler.base_lrs = [rate] * len(groups)
