"""Retired keys of trainerArgs, for the tables that check both Python and the API server."""

from grpo_api.sft_args import SFTArgs
from grpo_api.trainer_args import TrainerArgs
from support.runs import manifest, sft_manifest, sweep_manifest

# By key: a value that is retired, and one that is harmless.
VALUES = {
    "accelerator_config": ({"split_batches": True}, {}),
    "cache_implementation": ("static", ""),
    "debug": (["underflow_overflow"], []),
    "ds3_gather_for_generation": (False, True),
    "ignore_data_skip": (True, False),
    "label_names": (["targets"], []),
    "optim": ("galore_adamw", "adamw_8bit"),
    "optim_target_modules": (["attn"], []),
    "restore_callback_states_from_checkpoint": (True, False),
    "skip_memory_metrics": (False, True),
    "transformers_continuous_batching_config": ({"max_memory_percent": 0.4}, {}),
    "use_transformers_continuous_batching": (True, False),
}


def _documents(key, value):
    if key in TrainerArgs.model_fields:
        yield manifest(trainerArgs={key: value})
        yield sweep_manifest(manifest(trainerArgs={key: value}), grid={"training.seed": [1, 2]})
    if key in SFTArgs.model_fields:
        yield sft_manifest(trainerArgs={key: value})


RETIRED_CASES = [(each, key) for key, (retired, _) in VALUES.items() for each in _documents(key, retired)]
HARMLESS_CASES = [each for key, (_, harmless) in VALUES.items() for each in _documents(key, harmless)]
