"""Turns a config of rLLM into a GRPORun with a workflow."""

import math

from grpo_api.episodes import Episodes
from grpo_api.training import DynamicSampling
from grpo_cli.importing.draft import Imported
from grpo_cli.importing.fields import maximum
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.rllm import program
from grpo_cli.importing.rllm.keys import ARGS, MASKS, RLLM
from grpo_cli.importing.source import Options, Source
from grpo_cli.importing.verl import hardware, policy, schedule
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ROLLOUT
from grpo_cli.importing.verl.loggers import carry_loggers

_STEPWISE = "rllm.stepwise_advantage"
_CREDITS = {"per_step": "PerStep", "broadcast": "Broadcast"}
_SHAPING = {f"{ARGS}.gamma": "discount", f"{ARGS}.reward_bonus_coeff": "bonus"}
_ENDINGS = {
    f"{MASKS}.mask_env_done": "Done",
    f"{MASKS}.mask_max_turns_exceeded": "MaxTurns",
    f"{MASKS}.mask_max_prompt_length_exceeded": "PromptTooLong",
    f"{MASKS}.mask_max_response_length_exceeded": "ReplyTooLong",
}
_MOST_ROUNDS = maximum(DynamicSampling, "maxRounds")


def _batch(draft: ConfigDraft) -> int:
    """Returns its episodes."""
    trained, drawn, multiplier = (
        "data.train_batch_size",
        "data.gen_batch_size",
        "rllm.rejection_sample.multiplier",
    )
    tasks = draft.number(trained)
    if draft.take(key := "rllm.rejection_sample.enable", bool):
        draft.put("algorithm.dynamicSampling", {"needs": "MixedSuccess", "maxRounds": _MOST_ROUNDS}, key)
        text = f"a batch is refilled at most {_MOST_ROUNDS} times, and each round is sized for you"
        draft.note(Topic.DIFFERS, [key, *draft.present([drawn, multiplier])], text)
        key = trained
    else:
        # Without rejection, rLLM trains on all that it draws.
        draft.number(multiplier, float)
        key = trained if draft.number(drawn) == tasks else drawn
    draft.kept |= {"episodes.groups", "algorithm.generations"}
    draft.put("episodes.groups", groups := draft.number(key), key)
    draft.put("algorithm.generations", generations := draft.number(f"{ROLLOUT}.n"), f"{ROLLOUT}.n")
    return int(groups * generations)


def _advantages(draft: ConfigDraft) -> None:
    mode, divides = f"{_STEPWISE}.mode", f"{_STEPWISE}.normalize_by_steps"
    credit = None
    if draft.take(f"{_STEPWISE}.enable", bool):
        draft.put("episodes.advantages.credit", credit := draft.choice(mode, _CREDITS), mode)
    if credit == "PerStep":
        for key, name in _SHAPING.items():
            draft.copy(key, f"episodes.advantages.{name}")
    elif credit == "Broadcast":
        draft.copy(divides, "episodes.advantages.divideBySteps")
    draft.skip(mode, "stepwise_advantage is off")
    draft.skip(divides, "only broadcast reads it")
    draft.skip(" ".join(_SHAPING), "only per_step reads the rewards of steps")
    policy.carry_estimator(draft)


def _masks(draft: ConfigDraft) -> None:
    draft.copy("rllm.mask_truncated_samples", "algorithm.maskTruncated")
    if not draft.take(key := f"{MASKS}.enable", bool):
        draft.skip(f"{MASKS}.mask_*", "compact_filtering is off; timed-out and failed episodes never count")
        return
    masked = {each: ending for each, ending in _ENDINGS.items() if draft.take(each, bool)}
    draft.put("episodes.maskEndings", list(masked.values()), key, *masked)
    if kept := [
        each for each in (f"{MASKS}.mask_timeout", f"{MASKS}.mask_error") if not draft.take(each, bool)
    ]:
        draft.note(Topic.DIFFERS, kept, "timed-out and failed episodes are always left out")
    draft.skip(f"{MASKS}.mask_unknown", "every episode has a known ending")


def _capped(draft: ConfigDraft, name: str, value: int, key: str) -> None:
    most = maximum(Episodes, name)
    draft.put(f"episodes.{name}", min(value, most), key)
    if value > most:
        draft.note(Topic.DIFFERS, [key], f"cut to {most}, the most that spec.episodes.{name} takes")


def _limits(draft: ConfigDraft, ranks: int) -> None:
    key = "rllm.workflow.n_parallel_tasks"
    _capped(draft, "maxConcurrent", -(-draft.number(key) // ranks), key)
    if ranks > 1:
        draft.note(
            Topic.DIFFERS, [key], f"shared out among the {ranks} ranks, as maxConcurrent holds for each"
        )
    _capped(draft, "tries", draft.number(key := "rllm.workflow.retry_limit"), key)
    keys = [f"{ARGS}.timeout", *filter(draft.has, ["rllm.agent.trajectory_timeout"])]
    seconds, key = min((draft.number(key, float), key) for key in keys)
    _capped(draft, "timeoutSeconds", math.ceil(seconds), key)


def import_rllm(source: Source, options: Options) -> Imported:
    draft = ConfigDraft(source, options, RLLM)
    policy.carry_policy(draft)
    draft.copy("data.max_response_length", "rollout.maxCompletionTokens")
    program.carry_dataset(draft)
    sequences = program.carry_workflow(draft) * _batch(draft)
    program.carry_benchmark(draft)
    _advantages(draft)
    _masks(draft)
    schedule.carry_schedule(draft, schedule.carry_updates(draft, sequences))
    _limits(draft, hardware.carry_hardware(draft, draft.number(hardware.GPUS), hardware.GPUS))
    carry_loggers(draft)
    return draft.finish()
