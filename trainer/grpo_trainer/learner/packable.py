"""Whether a model's passes can be laid out as one sequence, and split over ranks. It needs no weights."""

import math
from dataclasses import dataclass
from typing import Any, Self

from grpo_trainer.learner import attention, linear_attention

_TEXT_AND_IMAGES = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe")
"""Those that a test has shown to hand a layout on to their text model."""
WINDOW_ONLY_IN_MASK = ("doge", "paligemma", "phimoe", "qwen2_moe")
"""Their layers do not tell the attention function of their sliding window."""


def _has_other_layers(model: Any, *also_plain: str) -> bool:
    kinds = {*(getattr(model.config.get_text_config(), "layer_types", None) or ())}
    return bool(model._is_stateful or kinds - {"full_attention", "sliding_attention", *also_plain})


def _obstacle(model: Any) -> str | None:
    config = model.config.get_text_config()
    is_gated_delta = config.model_type in linear_attention.MODEL_TYPES
    is_replaceable = model.is_backend_compatible() or is_gated_delta  # these do not declare it
    if config._attn_implementation not in attention.BACKENDS or not is_replaceable:
        return f"its attention ({config._attn_implementation}) cannot be replaced"
    if config is not model.config and model.config.model_type not in _TEXT_AND_IMAGES:
        return "it takes more than text"
    if is_gated_delta:
        return "kernels from the Hub replace its linear attention" if model.use_kernels else None
    return "not all its layers are plain attention" if _has_other_layers(model) else None


def _stretches_past(config: Any) -> int | None:
    """The length from which the rotary frequencies follow the last position that a rank sees."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(of_kind for of_kind in rope.values() if isinstance(of_kind, dict))):
        if each.get("rope_type") == "longrope":
            return int(each.get("original_max_position_embeddings") or config.max_position_embeddings)
        if each.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None


@dataclass(frozen=True)
class Packable:
    """What a model allows. Wherever it is asked for, `longest` is the longest sequence, in tokens."""

    obstacle: str | None
    hidden_window: int | None
    """A sliding window of which the attention function may not be told."""
    stretches_past: int | None
    heads: int
    """What the ranks that share a pass must divide."""
    keeps_examples_apart: bool
    """Whether Transformers itself does, in a sequence whose positions start again at each."""

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        is_foreign = not type(model).__module__.startswith("transformers.")
        hides_window = is_foreign or config.model_type in WINDOW_ONLY_IN_MASK
        heads = getattr(config, "num_attention_heads", 1)
        if config.model_type in linear_attention.MODEL_TYPES:
            key_channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            heads = math.gcd(heads, config.linear_num_value_heads, key_channels)
        return cls(
            obstacle=_obstacle(model),
            hidden_window=getattr(config, "sliding_window", None) if hides_window else None,
            stretches_past=_stretches_past(config),
            heads=heads,
            keeps_examples_apart=model.is_backend_compatible()
            and not _has_other_layers(model, "chunked_attention"),
        )

    def why_not(self, longest: int) -> str | None:
        """Why it cannot be packed, as far as its configuration tells."""
        if not self.obstacle and (self.hidden_window or longest) < longest:
            return "its sliding window is shorter than the sequences, and is applied only by a mask"
        return self.obstacle

    def split_refusal(self, size: int, ranks: int, longest: int) -> str | None:
        """What is wrong with a `contextParallel` of this size, and what would work."""
        field = "spec.training.contextParallel"
        if size == 1:
            return None
        if cause := self.why_not(longest):
            return (
                f"{field}: only packed micro-batches can be split, and the model has none: {cause}. "
                "Set it to 1."
            )
        if (self.stretches_past or longest) < longest:
            return (
                f"{field}: past {self.stretches_past:,} tokens the model's rotary frequencies follow the "
                "length, which each rank would see differently. Set it to 1, or keep sequences within that."
            )
        if self.heads % size:
            fitting = " or ".join(str(n) for n in range(1, ranks + 1) if ranks % n == self.heads % n == 0)
            return f"{field}: {size} ranks cannot share the model's {self.heads} heads. Set it to {fitting}."
        return None
