"""Takes a model's sizes from a copy of it that has no memory behind its tensors."""

import copy
from collections import Counter
from typing import Any

import torch
import transformers

from grpo_trainer.preflight.shape import LinearAttention, Shape

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _adapted_experts(skeleton: Any) -> dict[str, int]:
    """PEFT knows in which families it gives each expert an adapter. Those are most of a model's adapters."""
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import ParamWrapper

    with torch.device("meta"):
        adapted = get_peft_model(copy.deepcopy(skeleton), LoraConfig(r=1, target_modules="all-linear"))
    gate, up, down = ("w1", "w3", "w2") if "mixtral" in skeleton.config.model_type else _PROJECTIONS
    sizes: Counter[str] = Counter()
    for layer in adapted.modules():
        if isinstance(layer, ParamWrapper) and layer.num_experts > 1:
            parts = (gate, up) if layer.parameter_name == "gate_up_proj" else (down,)
            sizes.update(dict.fromkeys(parts, (_count(layer.lora_A) + _count(layer.lora_B)) // len(parts)))
    return sizes


def _linear_attention(config: Any) -> LinearAttention | None:
    layers = (getattr(config, "layer_types", None) or []).count("linear_attention")
    if not (layers and hasattr(config, "linear_num_value_heads")):
        return None
    return LinearAttention(layers, config.linear_num_value_heads, config.linear_value_head_dim)


def shape_of(skeleton: Any, config: Any) -> Shape:
    """`config` is that of its text model."""

    def number(*names: str) -> int:
        return next(
            (found for name in names if isinstance(found := getattr(config, name, 0), int) and found), 0
        )

    heads, hidden, head = config.num_attention_heads, config.hidden_size, skeleton.get_output_embeddings()
    experts, chosen = (
        number("num_experts", "num_local_experts", "n_routed_experts"),
        number("num_experts_per_tok"),
    )
    width = number("moe_intermediate_size", "intermediate_size") or 4 * hidden
    shared = number("shared_expert_intermediate_size") or width * number("n_shared_experts")
    lists = [module for module in skeleton.modules() if isinstance(module, torch.nn.ModuleList)]
    linear_layers = {
        name: sum(module.weight.shape)
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and module is not head
    }
    return Shape(
        parameters=_count(skeleton),
        layers=config.num_hidden_layers,
        hidden=hidden,
        intermediate=width * max(chosen, 1) + shared,
        heads=heads,
        kv_heads=number("num_key_value_heads") or heads,
        head_size=number("head_dim") or hidden // heads,
        vocabulary=config.vocab_size,
        linear_layers=linear_layers,
        expert_adapters=_adapted_experts(skeleton) if experts else {},
        largest_layer=max((_count(layer) for each in lists for layer in each), default=0),
        is_tied=bool(getattr(skeleton, "all_tied_weights_keys", None)),
        experts=experts,
        chosen_experts=chosen if experts else 0,
        linear_attention=_linear_attention(config),
    )
