"""What the importers say alike about saves and W&B."""

from grpo_api.envelope import Checkpoints
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.fields import maximum
from grpo_cli.importing.notes import Topic

_MOST_KEPT = maximum(Checkpoints, "keep")


def keep_saves(draft: Draft, count: int | None, key: str) -> None:
    """With no count, the recipe kept them all."""
    if count is not None and 0 < count <= _MOST_KEPT:
        draft.put("checkpoints.keep", count, key)
    else:
        text = f"the newest 2 saves are kept, and not all; spec.checkpoints.keep goes up to {_MOST_KEPT}"
        draft.note(Topic.DIFFERS, [key], text)


def use_wandb(draft: Draft, key: str) -> None:
    draft.put("logging.wandb.secretName", "wandb", key)
    text = "for W&B, `kubectl create secret generic wandb --from-literal WANDB_API_KEY=...`"
    draft.note(Topic.TO_DO, (), text)
