"""Loads the model that is trained, and the reference that a KL term compares it with."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peft import get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.integrations.liger import apply_liger_kernel
from transformers.integrations.neftune import activate_neftune
from transformers.trainer_utils import validate_quantization_for_training
from trl.models import enable_selective_activation_checkpointing
from trl.trainer.utils import create_model_from_path, disable_dropout_in_model

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner.config import LearnerConfig

_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json")


def is_zero3(arguments: Any) -> bool:
    return arguments.deepspeed_plugin is not None and arguments.deepspeed_plugin.zero_stage == 3


@contextmanager
def _with_weights_of(checkpoint: Path, model_dir: Path) -> Iterator[Path]:
    """A folder with the starting model's configuration and code, and the checkpoint's weights.

    Only Transformers' loader fuses tensors that are stored apart, such as experts, and it would run any code
    that it found in the checkpoint.
    """
    with tempfile.TemporaryDirectory() as folder:
        weights = [file for pattern in _WEIGHT_FILES for file in checkpoint.glob(pattern)]
        others = [
            file
            for file in model_dir.iterdir()
            if file.suffix != ".bin" and not any(file.match(pattern) for pattern in _WEIGHT_FILES)
        ]
        for file in (*weights, *others):
            Path(folder, file.name).symlink_to(file.absolute())
        yield Path(folder)


def load_model(config: LearnerConfig, model_dir: Path) -> Any:
    with config.fsdp.loading() if config.fsdp else nullcontext():
        model = create_model_from_path(str(model_dir), **config.model_arguments)
    if config.disables_dropout:
        disable_dropout_in_model(model)
    return model


def _add_adapters(model: Any, config: LearnerConfig, arguments: Any) -> Any:
    # ZeRO-3 gathers a layer's parameters into one buffer, so its adapters cannot be of another type.
    model = get_peft_model(model, config.lora, autocast_adapter_dtype=not is_zero3(arguments))
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise RunFailure(
            "InvalidSpec",
            "spec.training.lora.targetModules names the model's head, whose weights the loss reads directly, "
            "so an adapter there would never train. Leave it out.",
        )
    if config.disables_dropout:
        disable_dropout_in_model(model)
    return model


def load_policy(config: LearnerConfig, arguments: Any, model_dir: Path, checkpoint: Path | None) -> Any:
    """DeepSpeed's checkpoints are shards, which it loads by itself later."""
    resumed = None if arguments.deepspeed else checkpoint
    if config.lora:
        model = _add_adapters(load_model(config, model_dir), config, arguments)
        if resumed:
            model.load_adapter(str(resumed), "default", is_trainable=True)
        return model
    if resumed is None:
        return load_model(config, model_dir)
    with _with_weights_of(resumed, model_dir) as folder:
        return load_model(config, folder)


def _checkpoint_gradients(model: Any, config: LearnerConfig, arguments: Any) -> None:
    options = dict(arguments.gradient_checkpointing_kwargs or {})
    if config.lora:
        model.enable_input_require_grads()
        if is_zero3(arguments):  # the other kind compares tensors that ZeRO-3 has meanwhile partitioned
            options["use_reentrant"] = True
    if options.pop("selective", False):
        if options.get("use_reentrant"):
            raise RunFailure(
                "InvalidSpec",
                "spec.trainerArgs.gradient_checkpointing_kwargs: selective does not work with use_reentrant, "
                "which LoRA under ZeRO3 always needs. Remove one of them.",
            )
        enable_selective_activation_checkpointing(model)
    layers = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options or None, **layers)


def prepare_for_training(model: Any, config: LearnerConfig, arguments: Any) -> None:
    """Turns on what `trainerArgs` asks of the model itself."""
    validate_quantization_for_training(model)
    model.config.use_cache = arguments.use_cache
    if arguments.use_liger_kernel:
        # That kernel would replace the head, from which the loss takes its log-probabilities.
        apply_liger_kernel(
            model, {**(arguments.liger_kernel_config or {}), "fused_linear_cross_entropy": False}
        )
    if arguments.gradient_checkpointing:
        _checkpoint_gradients(model, config, arguments)
    if arguments.neftune_noise_alpha is not None:
        activate_neftune(model, arguments.neftune_noise_alpha)


def router_loss_weight(model: Any, config: LearnerConfig) -> float:
    """Of the loss that balances a mixture of experts. It is 0 for any other model."""
    settings, chosen = model.config.get_text_config(), config.router_loss_weight
    if not hasattr(settings, "output_router_logits"):
        if chosen:
            raise RunFailure(
                "InvalidSpec",
                "spec.trainerArgs.router_aux_loss_coef: the model is no mixture of experts. Remove it.",
            )
        return 0.0
    settings.output_router_logits = False  # each pass that needs them asks
    return float(getattr(settings, "router_aux_loss_coef", 0.0) if chosen is None else chosen)
