"""The optimiser, and all that verl counts in batches and we count in optimiser steps."""

from grpo_cli.importing.notes import Topic
from grpo_cli.importing.outputs import keep_saves
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, DEFAULTS, OPTIM, ROLLOUT

BATCHES = "trainer.total_training_steps"
# FSDP, Megatron, TorchTitan and VeOmni each have their own names.
_DECAYS = (f"{OPTIM}.lr_decay_style", f"{OPTIM}.decay_type")
_FLOOR_SHARES = (f"{OPTIM}.min_lr_ratio", f"{OPTIM}.min_lr_factor")
_FLOOR_RATES = (f"{OPTIM}.min_lr", f"{OPTIM}.lr_min")


def carry_updates(draft: ConfigDraft, sequences: int) -> int:
    """Returns the optimiser steps of a batch that has so many sequences."""
    size, epochs = f"{ACTOR}.ppo_mini_batch_size", f"{ACTOR}.ppo_epochs"
    per_step = draft.number(size) * draft.number(f"{ROLLOUT}.n")
    updates: int = max(-(-sequences // per_step), 1)
    draft.put("episodes.updates", updates, size)
    draft.put("algorithm.iterations", iterations := int(draft.number(epochs)), epochs)
    if sequences % per_step:
        text = f"steps of {per_step} do not divide a batch's {sequences} sequences, so each takes fewer"
        draft.note(Topic.DIFFERS, draft.present([size, "ppo_mini_batch_size", f"{ROLLOUT}.n"]), text)
    return updates * iterations


def _optimiser(draft: ConfigDraft) -> None:
    draft.copy(f"{OPTIM}.lr", "training.learningRate")
    draft.copy(f"{OPTIM}.weight_decay", "training.weightDecay")
    draft.copy(f"{ACTOR}.grad_clip", "training.maxGradNorm")
    key = f"{OPTIM}.betas"
    if len(betas := draft.take(key, list) or []) != 2:
        draft.refuse(key, "must be two numbers, such as [0.9, 0.999]")
    elif betas != DEFAULTS[key]:
        draft.put("trainerArgs.adam_beta1", betas[0], key)
        draft.put("trainerArgs.adam_beta2", betas[1], key)


def _warm_up(draft: ConfigDraft, steps_a_batch: int) -> None:
    steps, ratio = f"{OPTIM}.lr_warmup_steps", f"{OPTIM}.lr_warmup_steps_ratio"
    if (batches := draft.number(steps, least=-1)) < 0:
        draft.copy(ratio, "training.warmupRatio")
        return
    draft.put("training.warmupSteps", batches * steps_a_batch or None, steps)
    if batches == 0 and draft.get(ratio, float):
        text = (
            "there is no warm-up, though newer versions of verl use this; for that, make lr_warmup_steps -1"
        )
        draft.skip(ratio, text, Topic.DIFFERS)
    draft.skip(ratio, "lr_warmup_steps overrides it")


def _floor(draft: ConfigDraft) -> tuple[str, float] | None:
    """Gives the key that sets the lowest rate, and that rate as a share of the highest."""
    rate = draft.get(f"{OPTIM}.lr", float)
    for key in (*_FLOOR_SHARES, *_FLOOR_RATES):
        whole = rate if key in _FLOOR_RATES else 1
        if draft.take(key, float) and whole:
            return key, float(f"{draft.number(key, float, 0, whole) / whole:.12g}")
    return None


def _learning_rates(draft: ConfigDraft) -> None:
    warms_up = draft.at("training.warmupSteps") or draft.at("training.warmupRatio")
    older, newer = f"{OPTIM}.warmup_style", f"{OPTIM}.lr_scheduler_type"
    decays = [key for key in _DECAYS if draft.take(key, str) not in (None, "constant")]
    key = decays[0] if decays else older if draft.has(older) else newer
    constant = "constant" + "_with_warmup" * bool(warms_up)
    name = draft.choice(key, {"constant": constant, "cosine": "cosine", "linear": "linear"})
    if name != constant and (floor := _floor(draft)):
        if name == "cosine":
            name = "cosine_with_min_lr"
            draft.put("training.schedulerArgs", {"min_lr_rate": floor[1]}, floor[0])
        else:
            draft.note(Topic.DIFFERS, floor[:1], "a linear schedule falls to 0; only a cosine has a floor")
    draft.put("training.scheduler", name, key)
    draft.skip(f"{older} {newer}", f"{key.rpartition('.')[2]} overrides it")
    draft.skip(
        " ".join([*_FLOOR_SHARES, *_FLOOR_RATES]),
        "the learning rate does not decay" if name == constant else "another key sets the floor",
    )


def _checkpoints(draft: ConfigDraft, steps_a_batch: int) -> None:
    keys = ["trainer.save_freq", *["trainer.test_freq"] * bool(draft.at("benchmarks"))]
    intervals = {key: batches for key in keys if (batches := draft.number(key, least=-1)) > 0}
    if not intervals:
        draft.note(Topic.DIFFERS, keys, "the run saves at every 10% of its steps, as it resumes from saves")
    else:
        key = min(intervals, key=intervals.__getitem__)
        draft.put("checkpoints.every", intervals[key] * steps_a_batch, key)
        if {intervals.get(each) for each in keys} != {intervals[key]}:
            text = f"each save is validated, so both happen every {intervals[key]} batches"
            draft.note(Topic.DIFFERS, keys, f"{text}; spec.checkpoints.every counts optimiser steps")
    key = "trainer.max_actor_ckpt_to_keep"
    keep_saves(draft, draft.take(key, int), key)


def _length(draft: ConfigDraft, steps_a_batch: int) -> None:
    if draft.options.steps:
        draft.put("training.maxSteps", draft.options.steps * steps_a_batch, "--steps")
        draft.skip(BATCHES, "--steps holds instead", Topic.DIFFERS)
    elif draft.get(BATCHES, int) is not None:
        draft.put("training.maxSteps", draft.number(BATCHES) * steps_a_batch, BATCHES)
    else:
        epochs = draft.number("trainer.total_epochs")
        draft.put("training.epochs", None if epochs == 1 else epochs, "trainer.total_epochs")
    draft.skip("trainer.total_epochs", "a number of batches ends the run instead")


def carry_schedule(draft: ConfigDraft, steps_a_batch: int) -> None:
    """Comes after the benchmark, as validation bears on the saves."""
    _optimiser(draft)
    _warm_up(draft, steps_a_batch)
    _learning_rates(draft)
    _length(draft, steps_a_batch)
    _checkpoints(draft, steps_a_batch)
