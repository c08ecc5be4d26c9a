"""Tiny random models of the families that packing must handle, with the tokenizer of the tiny model."""

import transformers

from support.tiny_model import write_tiny_model

# Weights of the usual size would attend to all tokens alike, and hide which ones they were given.
_SHARED = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "initializer_range": 0.15,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2**16,
    "vocab_size": 100,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS |= {"router_aux_loss_coef": 0.5}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}
_ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_QWEN_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1, "out_hidden_size": 32}

TEXT = {
    "dense": ("qwen3", {}),
    "sliding": ("mistral", {"sliding_window": 6}),
    "hybrid": ("qwen3_5_text", _LINEAR),
    "experts": ("qwen3_moe", _EXPERTS),
    "alternating": ("gemma3_text", _ALTERNATING),
    "soft cap": ("gemma2", {**_ALTERNATING, "final_logit_softcapping": 2.0}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "router_aux_loss_coef": 0.5, "sliding_window": 6}),
    "hybrid experts": ("qwen3_5_moe_text", _LINEAR | _SHARED_EXPERT),
    "qwen3 next": ("qwen3_next", _LINEAR | _SHARED_EXPERT),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "masked window": ("qwen2_moe", {**_SHARED_EXPERT, **_ALTERNATING, "use_sliding_window": True}),
}
WITH_IMAGES = {
    "hybrid with images": ("qwen3_5", "hybrid", _QWEN_EYES),
    "hybrid experts with images": ("qwen3_5_moe", "hybrid experts", _QWEN_EYES),
    "alternating with images": ("gemma3", "alternating", {**_EYES, "image_size": 32}),
    "sliding with images": ("mistral3", "sliding", {**_EYES, "model_type": "pixtral"}),
}


def model_of(name, **settings):
    transformers.set_seed(0)
    wrapper, text, eyes = WITH_IMAGES.get(name, (None, name, None))
    kind, own = TEXT[text]
    config = transformers.AutoConfig.for_model(kind, **_SHARED | own | settings)
    if wrapper is None:
        return transformers.AutoModelForCausalLM.from_config(config)
    whole = transformers.AutoConfig.for_model(wrapper, text_config=config.to_dict(), vision_config=dict(eyes))
    return transformers.AutoModelForImageTextToText.from_config(whole)


def write_architecture(folder, name, **settings):
    model_of(name, **settings).save_pretrained(write_tiny_model(folder))
    return folder
