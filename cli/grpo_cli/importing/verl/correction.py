"""Carries over the importance weights that correct for the gap to vLLM's probabilities."""

import re

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, CORRECTION

_OURS = "vllm_importance_sampling"
_LEVEL, _LIMIT = f"{CORRECTION}.rollout_is", f"{CORRECTION}.rollout_is_threshold"
_OLDER_LIMIT = f"{ACTOR}.tis_imp_ratio_cap"
_USUAL_LIMIT = 2
_NUMBER = r"[0-9]+(?:\.[0-9]*)?(?:e-?[0-9]{1,2})?"


def _weights(draft: ConfigDraft) -> None:
    """One limit caps a weight. Two, as in 0.5_5.0, mask the weights outside them."""
    level = draft.choice(_LEVEL, {"token": "token", "sequence": "sequence"})
    limits = draft.take_as_written(_LIMIT)
    found = re.fullmatch(f"(?:({_NUMBER})_)?({_NUMBER})", str(_USUAL_LIMIT if limits is None else limits))
    if not found:
        draft.refuse(_LIMIT, "must be a number, or two as in 0.5_5.0")
        return
    draft.put(f"trainerArgs.{_OURS}_mode", f"{level}_{'mask' if found[1] else 'truncate'}", _LEVEL)
    draft.put(f"trainerArgs.{_OURS}_clip_min", float(found[1]) if found[1] else None, _LIMIT)
    draft.put(f"trainerArgs.{_OURS}_clip_max", float(found[2]), _LIMIT)


def carry_correction(draft: ConfigDraft) -> None:
    if draft.get(_LEVEL, str):
        _weights(draft)
    elif (draft.take(_OLDER_LIMIT, float) or 0) > 0:
        draft.copy(_OLDER_LIMIT, f"trainerArgs.{_OURS}_clip_max")
    else:
        draft.put(f"trainerArgs.{_OURS}_correction", False)
        text = (
            "off, as verl has it by default; remove the line to correct for the gap to vLLM's probabilities"
        )
        draft.note(Topic.ASSUMED, [f"{_OURS}_correction"], text)
