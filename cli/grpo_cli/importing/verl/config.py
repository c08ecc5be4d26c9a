"""Turns a config of verl itself into a GRPORun. Its workflow of one turn follows verl's conventions."""

from grpo_cli.importing.draft import Imported
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.source import Options, Source
from grpo_cli.importing.verl import data, grading, hardware, policy, schedule
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, MODEL, OPTIM, ROLLOUT
from grpo_cli.importing.verl.loggers import carry_loggers
from grpo_cli.importing.verl.plain_keys import REFUSED, VERL


def _refuse_other_training(draft: ConfigDraft) -> None:
    estimator = draft.get(policy.ESTIMATOR, str)
    if estimator not in ("grpo", "rloo"):
        cause = "gae, verl's default, needs a critic" if estimator == "gae" else "this estimator is not here"
        draft.refuse(policy.ESTIMATOR, f"{cause}; to train with GRPO, add --set {policy.ESTIMATOR}=grpo")
    for key, (off, fix) in REFUSED.items():
        if draft.take_as_written(key) not in (None, off):
            draft.refuse(key, fix)


def _batch(draft: ConfigDraft) -> int:
    """Returns its sequences."""
    key, drawn, samples = "data.train_batch_size", "data.gen_batch_size", f"{ROLLOUT}.n"
    if not grading.carry_filter(draft) and draft.take(drawn, int) not in (None, draft.get(key, int)):
        cause = f"without filter_groups, some versions of verl train on this many and others on {key}"
        draft.refuse(drawn, f"{cause}; give both one value")
    if (generations := draft.number(samples)) == 1:
        draft.refuse(samples, f"a group needs at least 2 completions to compare; add --set {samples}=8")
    draft.kept |= {"episodes.groups", "algorithm.generations"}
    draft.put("episodes.groups", groups := draft.number(key), key)
    draft.put("algorithm.generations", generations, samples)
    return int(groups * generations)


def _reply_length(draft: ConfigDraft) -> None:
    own, usual = f"{ROLLOUT}.response_length", "data.max_response_length"
    is_usual = draft.take(own, int) in (None, draft.get(usual, int))
    draft.copy(usual if is_usual else own, "rollout.maxCompletionTokens")
    draft.skip(usual, f"{own} holds instead, as it does in verl")


def _megatron_names(draft: ConfigDraft) -> None:
    """Megatron has keys of its own for some settings. Comes after those that it replaces."""
    if draft.take(key := f"{OPTIM}.clip_grad", float) != 1:
        if draft.at("training.maxGradNorm") not in (1, draft.get(key, float)):
            draft.refuse(key, f"{ACTOR}.grad_clip gives another limit; keep one")
        draft.copy(key, "training.maxGradNorm")
    if draft.take(key := f"{OPTIM}.lr_decay_style", str) not in (None, "constant"):
        draft.put("training.scheduler", draft.choice(key, {"cosine": "cosine", "linear": "linear"}), key)
    if draft.number(key := f"{MODEL}.lora.rank", least=0):
        draft.copy(key, "training.lora.rank")
        draft.copy(f"{MODEL}.lora.alpha", "training.lora.alpha")
        draft.copy(f"{MODEL}.lora.dropout", "training.lora.dropout")
        draft.skip(f"{MODEL}.lora.*", "plain LoRA adapts every linear layer", Topic.DIFFERS)
    draft.skip(f"{MODEL}.lora.*", f"{key} is 0")


def import_verl(source: Source, options: Options) -> Imported:
    draft = ConfigDraft(source, options, VERL)
    _refuse_other_training(draft)
    policy.carry_policy(draft)
    data.check_path(draft, f"{MODEL}.path", draft.get(f"{MODEL}.path", str) or "")
    _reply_length(draft)
    data.carry_data(draft)
    data.carry_benchmarks(draft)
    policy.carry_estimator(draft)
    schedule.carry_schedule(draft, schedule.carry_updates(draft, _batch(draft)))
    _megatron_names(draft)
    hardware.carry_hardware(draft, draft.number(hardware.GPUS), hardware.GPUS)
    carry_loggers(draft)
    return draft.finish()
