"""Whether the model's passes will be packed, and can be split as `contextParallel` asks."""

from dataclasses import replace

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.learner.packable import Packable
from grpo_trainer.preflight.verdicts import error, warning


def check_packing(spec: LanguageRunSpec, packable: Packable, longest: int) -> list[Check]:
    """`longest` is the longest sequence that the spec allows, by which the trainer also decides."""
    chosen = (spec.trainer_args.model_init_kwargs or {}).get("attn_implementation") or spec.model.attention
    if chosen not in (None, "sdpa", "flash_attention_2"):
        packable = replace(packable, obstacle=f"its attention ({chosen}) cannot be replaced")
    if refusal := packable.split_refusal(spec.training.context_parallel, spec.workers.world_size, longest):
        return [error("parallelism", "InvalidSpec", refusal)]
    cause, message = packable.why_not(longest), None
    if isinstance(spec, GRPORunSpec) and spec.update.packed:
        if coupling := loss_config(spec).coupling:
            message = f"Updates are not packed, since {coupling} depends on the whole micro-batch."
        elif cause:
            message = (
                f"The model is not packed, since {cause}. Its micro-batches are padded rows, up to "
                "spec.training.perDeviceBatchSize of them, each with its own copy of the prompt."
            )
    elif isinstance(spec, SFTRunSpec) and spec.sequences.packing and cause:
        is_wrapped = spec.trainer_args.packing_strategy == "wrapped" and not spec.trainer_args.padding_free
        if not is_wrapped and not packable.keeps_examples_apart:
            message = (
                f"The model is not packed, since {cause}. So that examples do not see each other, each gets "
                "a padded row, which can take much more memory. Consider spec.sequences.packing: false."
            )
    return [warning("model", "NotPacked", message)] if message else []
