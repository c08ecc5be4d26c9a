"""Turns a config of verl itself into a GRPORun. Its workflow of one turn follows verl's conventions."""

from grpo_cli.importing.draft import Imported
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.source import Options, Source
from grpo_cli.importing.verl import backends, data, grading, hardware, policy, schedule, versions
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import MODEL, ROLLOUT
from grpo_cli.importing.verl.loggers import carry_loggers
from grpo_cli.importing.verl.plain_keys import REFUSED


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


def _reference_model(draft: ConfigDraft) -> None:
    key = "actor_rollout_ref.ref.model.path"
    if draft.at("algorithm.beta") and draft.take(key, str) not in (None, draft.get(f"{MODEL}.path", str)):
        draft.refuse(
            key, f"the KL term is always to the starting model; to accept that, add --set {key}=null"
        )


def _epochs(draft: ConfigDraft) -> None:
    """Comes after the schedule. An epoch here is as many batches as the rows fill, whatever is filtered."""
    key, drawn = "trainer.total_epochs", "data.gen_batch_size"
    if draft.at("training.maxSteps"):
        if draft.has(key) and not draft.options.steps:
            draft.note(
                Topic.DIFFERS, [schedule.BATCHES], "all are trained on, even if total_epochs run out first"
            )
    elif draft.at("algorithm.dynamicSampling"):
        groups = draft.at("episodes.groups")
        if (rows := draft.get(drawn, int) or groups) > groups:
            draft.put("training.epochs", float(f"{draft.number(key) * groups / rows:.4g}"), key, drawn)
        text = (
            f"the run has a batch for every {max(rows, groups)} rows of each of these epochs. DAPO's recipe "
            "has fewer if it refills batches; --steps gives an exact count"
        )
        draft.note(Topic.DIFFERS, [key], text)


def import_verl(source: Source, options: Options) -> Imported:
    draft = ConfigDraft(source, options, backends.upstream_of(source))
    _refuse_other_training(draft)
    versions.check_version(draft)
    policy.carry_policy(draft)
    _reference_model(draft)
    data.check_path(draft, f"{MODEL}.path", draft.get(f"{MODEL}.path", str) or "")
    _reply_length(draft)
    data.carry_data(draft)
    data.carry_benchmarks(draft)
    policy.carry_estimator(draft)
    schedule.carry_schedule(draft, schedule.carry_updates(draft, _batch(draft)))
    _epochs(draft)
    backends.carry_own_names(draft)
    hardware.carry_hardware(draft, draft.number(hardware.GPUS), hardware.GPUS)
    carry_loggers(draft)
    return draft.finish()
