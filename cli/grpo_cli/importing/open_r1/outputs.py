"""What a recipe saves, publishes, scores and logs."""

import math
from pathlib import PurePosixPath
from typing import get_args

from grpo_api.benchmarks import PLAYED, BenchmarkName
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.outputs import keep_saves, use_wandb

_CALLBACK = "push_to_hub_revision"
_BENCHMARKS = [name for name in get_args(BenchmarkName) if name not in ("custom", *PLAYED)]
_PUBLISHES = ("push_to_hub", _CALLBACK, "callbacks")
HUB_FIELDS = {
    "hub_revision": "hub.revision",
    "hub_model_revision": "hub.revision",
    "hub_private_repo": "hub.private",
    "overwrite_hub_revision": "hub.overwrite",
}
WANDB_FIELDS = {
    "wandb_project": "logging.wandb.project",
    "wandb_entity": "logging.wandb.entity",
    "wandb_run_group": "logging.wandb.group",
}


def _percentage(share: float) -> str:
    # Rounded down, since the interval in steps is rounded up.
    ten_thousandths = max(math.floor(round(min(share, 1) * 1e6, 3)), 1)
    return f"{ten_thousandths / 1e4:.4f}".rstrip("0").rstrip(".") + "%"


def _interval(draft: Draft) -> None:
    strategy = (draft.get("save_strategy", str) or "steps").lower()
    epochs = draft.get("num_train_epochs", float)
    if strategy == "steps":
        every = draft.get("save_steps", float)
        every = _percentage(every) if every and 0 < every < 1 else every
        draft.put("checkpoints.every", every, "save_steps", "save_strategy")
    elif strategy == "epoch" and epochs and epochs > 0 and not draft.at("training.maxSteps"):
        draft.put("checkpoints.every", _percentage(1 / epochs), "save_strategy")
    elif strategy in ("no", "false", "off", "best", "epoch"):
        text = "the run saves at every 10% of its steps, as it resumes from saves; see spec.checkpoints.every"
        draft.note(Topic.DIFFERS, ["save_strategy"], text)
    else:
        draft.refuse("save_strategy", "must be steps, epoch or no")
    draft.leave_out(["save_steps"], Topic.NO_EFFECT, "save_strategy is not `steps`")


def carry_checkpoints(draft: Draft) -> None:
    _interval(draft)
    keep_saves(draft, draft.get("save_total_limit", int), "save_total_limit")


def _repository(draft: Draft) -> str | None:
    """Transformers names it after the output folder, and gives one with no owner to the token's user."""
    key = "hub_model_id" if draft.has("hub_model_id") else "output_dir"
    written = draft.get(key, str) or ""
    name = written if key == "hub_model_id" else PurePosixPath(written).name
    draft.check_filled_in(key, name)
    if name and "/" not in name and draft.options.hub_owner:
        return f"{draft.options.hub_owner}/{name}"
    if name:
        return name
    fix = "has no name; add --set hub_model_id=OWNER/NAME"
    keys = dict.fromkeys(["hub_model_id", *draft.present([*_PUBLISHES, *HUB_FIELDS])])
    draft.note(
        Topic.TO_DO, keys, f"nothing is published, as the repository {fix}. Exports stay on the volume"
    )
    return None


def carry_hub(draft: Draft) -> None:
    callbacks = draft.get("callbacks", list) or []
    if others := [str(name)[:80] for name in callbacks if name != _CALLBACK]:
        draft.note(Topic.DIFFERS, ["callbacks"], f"a fork's own does not run here: {', '.join(others)}")
    draft.account_for(*_PUBLISHES)
    if not any([draft.get("push_to_hub", bool), draft.get(_CALLBACK, bool), _CALLBACK in callbacks]):
        draft.leave_out(["hub_model_id", *HUB_FIELDS], Topic.NO_EFFECT, "the recipe publishes nothing")
    elif repository := _repository(draft):
        draft.put("hub.repo", repository, "hub_model_id")
        draft.put("hub.secretName", "hf", "hub_model_id")
        for key, path in HUB_FIELDS.items():
            draft.copy(key, path)
        text = "to publish, `kubectl create secret generic hf --from-literal HF_TOKEN=...` with a write token"
        draft.note(Topic.TO_DO, (), text)
    if (owner := draft.options.hub_owner) and not (draft.at("hub.repo") or "").startswith(f"{owner}/"):
        draft.note(Topic.NO_EFFECT, ["--hub-owner"], "the recipe names another owner, or publishes nothing")


def carry_benchmarks(draft: Draft) -> None:
    names = [str(name) for name in draft.get("benchmarks", list) or ()]
    names = list(dict.fromkeys(each for name in names for each in (_BENCHMARKS if name == "all" else [name])))
    draft.put("benchmarks", [{"name": name} for name in names if name in _BENCHMARKS], "benchmarks")
    if draft.kind == "SFTRun":
        for index in range(len(draft.spec["benchmarks"])):
            draft.copy("system_prompt", f"benchmarks.{index}.systemPrompt")
        draft.leave_out(["system_prompt"], Topic.NO_EFFECT, "in an SFT recipe only benchmarks read it")
    if unknown := [name[:80] for name in names if name not in _BENCHMARKS]:
        text = f"left out: {', '.join(unknown)}. There are {', '.join(_BENCHMARKS)}, and files of your own"
        draft.note(Topic.DIFFERS, ["benchmarks"], text)


def carry_logging(draft: Draft) -> None:
    # Without the key, Transformers reports to whatever is installed.
    named = ["tensorboard", *["wandb"] * any(map(draft.has, WANDB_FIELDS))]
    trackers = {str(name).lower() for name in draft.get("report_to", list) or ()}
    trackers = trackers if draft.has("report_to") else set(named)
    draft.put("logging.tensorboard", bool(trackers & {"tensorboard", "all"}), "report_to")
    if trackers & {"wandb", "all"}:
        draft.defaults["wandb_project"] = "huggingface"
        use_wandb(draft, "report_to")
        for key, path in WANDB_FIELDS.items():
            draft.copy(key, path)
    draft.leave_out(WANDB_FIELDS, Topic.NO_EFFECT, "report_to does not name wandb")
    if others := sorted(name[:80] for name in trackers - {"tensorboard", "wandb", "all", "none"}):
        text = f"only TensorBoard and W&B are written, not {', '.join(others)}"
        draft.note(Topic.DIFFERS, ["report_to"], text)
