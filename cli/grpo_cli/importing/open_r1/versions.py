"""The defaults that a recipe relied on, by the version of TRL that it was written for."""

from grpo_api.base import Json
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.open_r1.reward_names import is_for_trl_script

CURRENT = "current"

_ALL = {"num_train_epochs": 3, "save_steps": 500, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_OLD = _ALL | {"gradient_checkpointing": False, "bf16": False}
_GRPO_0_18 = _OLD | {
    "loss_type": "bnpo",
    "top_k": 0,
    "beta": 0.04,
    "temperature": 1.0,
    "max_prompt_length": 512,
    "max_completion_length": 256,
    "vllm_mode": "server",
    "vllm_importance_sampling_correction": False,
    "use_bias_correction_kl": False,
}
_OLD_SFT = _OLD | {"packing_strategy": "wrapped", "average_tokens_across_devices": False}
DEFAULTS: dict[str, dict[str, Json]] = {
    "GRPORun": {
        # open-r1 read this column before it had a key for it, and the recipes of that time name none.
        "0.17": _GRPO_0_18 | {"top_k": 50, "temperature": 0.9, "dataset_prompt_column": "problem"},
        "0.18": _GRPO_0_18,
        CURRENT: _ALL | {"max_completion_length": 512, "vllm_mode": "colocate"},
    },
    "SFTRun": {"0.17": _OLD_SFT, "0.18": _OLD_SFT, CURRENT: _ALL},
}
# Keys that no earlier version takes.
_MARKS = {
    CURRENT: "dtype importance_sampling_level vllm_importance_sampling_correction use_bias_correction_kl "
    "vllm_max_model_length",
    "0.18": "vllm_mode vllm_tensor_parallel_size vllm_server_base_url generation_batch_size "
    "steps_per_generation delta",
}
# The manifest shows these even where they equal our default, since that is not what a reader remembers.
CHANGED = frozenset({"algorithm.loss", "algorithm.beta", "rollout.topK", "rollout.temperature"})


def version_of(draft: Draft) -> str:
    if draft.options.trl:
        return draft.options.trl
    if is_for_trl_script(draft):
        text = f"reward_funcs shows that the recipe is for {label(CURRENT)}; --trl chooses another"
        draft.note(Topic.ASSUMED, (), text)
        return CURRENT
    for version, keys in _MARKS.items():
        if marks := draft.present(keys.split()):
            text = f"{marks[0]} shows that the recipe is for {label(version)}; --trl chooses another"
            draft.note(Topic.ASSUMED, (), text)
            return version
    return "0.17"


def other_script(draft: Draft) -> str | None:
    """What shows that a recipe is not for open-r1's script, which stayed with TRL 0.18."""
    if draft.options.trl == CURRENT:
        return f"--trl {CURRENT}"
    later = [] if draft.options.trl else _MARKS[CURRENT].split()
    return next(iter(draft.present(["dataset_id_or_path", "accelerate_config", *later])), None)


def label(version: str) -> str:
    return "today's TRL" if version == CURRENT else f"TRL {version}"
