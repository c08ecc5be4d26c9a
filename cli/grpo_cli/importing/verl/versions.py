"""A script does not say which verl it is for. Where that decides what is learned, the user is asked."""

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, DEFAULTS

_CLIP, _IN_REWARD = f"{ACTOR}.clip_ratio", "algorithm.use_kl_in_reward"
_SINCE_0_4 = f"{_IN_REWARD} {_CLIP}_* {ACTOR}.loss_agg_mode *.lora_rank *.lora.* reward.* model_engine"


def check_version(draft: ConfigDraft) -> None:
    bounds = f"{_CLIP}_low", f"{_CLIP}_high"
    if not draft.present(bounds) and (ratio := draft.get(_CLIP, float)) != DEFAULTS[_CLIP]:
        fix = " ".join(f"--set {key}={ratio}" for key in bounds)
        draft.refuse(_CLIP, f"verl 0.3 clips at this, and later versions at 0.2; remove it, or add {fix}")
    if draft.matching(_SINCE_0_4):
        return
    weight, in_loss = "algorithm.kl_ctrl.kl_coef", f"{ACTOR}.use_kl_loss"
    if not draft.get(in_loss, bool) and (beta := draft.get(weight, float)):
        cause = "verl 0.3 puts this KL term in the rewards, which have none here"
        moved = f"--set {in_loss}=true --set {ACTOR}.kl_loss_coef={beta}"
        fix = f"add {moved} for one in the loss, or --set {_IN_REWARD}=false for none"
        draft.refuse(weight, f"{cause}; {fix}")
    text = (
        "this is for verl 0.4 or later. By default 0.3 has an entropy bonus of 0.001, no dual clip, and "
        "without use_kl_loss a KL term in the rewards"
    )
    draft.note(Topic.ASSUMED, (), text)
