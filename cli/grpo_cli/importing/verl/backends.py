"""Carries over what Megatron, VeOmni and TorchTitan name in their own ways."""

from dataclasses import replace

from grpo_api.base import Json
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.source import Source
from grpo_cli.importing.verl.draft import ConfigDraft, Upstream
from grpo_cli.importing.verl.keys import ACTOR, MODEL, OPTIM, OPTIM_OVERRIDES
from grpo_cli.importing.verl.plain_keys import MEGATRON_LAYERS, VERL

_STRATEGY = f"{ACTOR}.strategy"
_DEFAULTS: dict[str, Json] = {
    "megatron": {_STRATEGY: "megatron"},
    "veomni": {_STRATEGY: "veomni", f"{OPTIM}.lr_scheduler_type": "cosine"},
    "torchtitan": {_STRATEGY: "torchtitan", f"{OPTIM}.decay_type": "linear"},
}
_ADAM = {
    f"{OPTIM}.eps": "adam_epsilon",
    f"{OPTIM_OVERRIDES}.eps": "adam_epsilon",
    f"{OPTIM_OVERRIDES}.adam_eps": "adam_epsilon",
    f"{OPTIM_OVERRIDES}.adam_beta1": "adam_beta1",
    f"{OPTIM_OVERRIDES}.adam_beta2": "adam_beta2",
}
_MODULES = {
    "linear_qkv": "q_proj k_proj v_proj",
    "linear_q": "q_proj",
    "linear_k": "k_proj",
    "linear_v": "v_proj",
    "linear_proj": "o_proj",
    "linear_fc1": "gate_proj up_proj",
    "linear_fc1_gate": "gate_proj",
    "linear_fc1_up": "up_proj",
    "linear_fc2": "down_proj",
}
_ONLY_SPEED = (
    "*fusion* *fused* *overlap* *pipeline* *dispatcher* *grouped_gemm *deepep recompute_* cuda_graph* "
    "attention_backend use_flash_attn persist_layer_norm"
)


def upstream_of(source: Source) -> Upstream:
    """`model_engine` picks a set of defaults."""
    return replace(VERL, defaults=VERL.defaults | _DEFAULTS.get(str(source.values.get("model_engine")), {}))


def _optimiser(draft: ConfigDraft) -> None:
    if draft.take(key := f"{OPTIM}.clip_grad", float) != 1:
        if draft.at("training.maxGradNorm") not in (1, draft.get(key, float)):
            draft.refuse(key, f"{ACTOR}.grad_clip gives another limit; keep one")
        draft.copy(key, "training.maxGradNorm")
    if draft.at("trainerArgs.adam_beta1") is not None and draft.get(_STRATEGY, str) == "megatron":
        draft.note(Topic.DIFFERS, [f"{OPTIM}.betas"], "these hold, though verl 0.9 gives Megatron none")
    for key, name in _ADAM.items():
        draft.copy(key, f"trainerArgs.{name}")


def _adapted_modules(draft: ConfigDraft, key: str) -> None:
    names = list(map(str, draft.take(key, list) or MEGATRON_LAYERS))
    if not _MODULES.keys() >= set(names):
        text = "every linear layer is adapted; give the model's own names in spec.training.lora.targetModules"
        draft.note(Topic.DIFFERS, [key], text)
    elif set(names) != set(MEGATRON_LAYERS):
        modules = dict.fromkeys(module for name in names for module in _MODULES[name].split())
        draft.put("training.lora.targetModules", list(modules), key)
        draft.note(Topic.ASSUMED, [key], "the model names its layers as Llama and Qwen do")


def _lora(draft: ConfigDraft) -> None:
    section = f"{MODEL}.lora"
    if not draft.number(f"{section}.rank", least=0):
        draft.skip(f"{section}.*", f"{section}.rank is 0")
        return
    for name in ("rank", "alpha", "dropout"):
        draft.copy(f"{section}.{name}", f"training.lora.{name}")
    _adapted_modules(draft, f"{section}.target_modules")


def _layers(draft: ConfigDraft) -> None:
    """Most of these overrides pick kernels, but some change the model or add a loss."""
    section = f"{ACTOR}.megatron.override_transformer_config"
    speed = draft.matching(" ".join(f"{section}.{name}" for name in _ONLY_SPEED.split()))
    keys = draft.matching(f"{section}.* {ACTOR}.megatron.override_mcore_model_config.*")
    text = "Megatron does not build the model, so its layers and losses are as its own config says"
    draft.leave_out(
        [key for key in keys if key not in speed and draft.source.values[key] is not None],
        Topic.DIFFERS,
        text,
    )


def carry_own_names(draft: ConfigDraft) -> None:
    """Comes after the settings that these replace."""
    _optimiser(draft)
    _lora(draft)
    _layers(draft)
