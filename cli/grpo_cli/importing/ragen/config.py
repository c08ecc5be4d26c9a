"""Turns a config of RAGEN into a GRPORun, which trains on `train` and is benchmarked on `val`."""

import math

from grpo_cli.importing.draft import Imported
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.ragen.games import carry_mix
from grpo_cli.importing.ragen.keys import RAGEN
from grpo_cli.importing.source import Options, Source
from grpo_cli.importing.verl import hardware, policy, rewards, schedule
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ROLLOUT
from grpo_cli.importing.verl.loggers import carry_loggers

_TURN_FIELDS = {
    "agent_proxy.max_turn": "maxTurns",
    "agent_proxy.max_actions_per_turn": "maxActionsPerTurn",
    "agent_proxy.action_sep": "actionSeparator",
    "agent_proxy.enable_think": "think",
}
_TURN_SCORES, _PENALTY = "agent_proxy.use_turn_scores", "es_manager.format_penalty"
_METHOD, _GROUPING = (f"agent_proxy.reward_normalization.{name}" for name in ("method", "grouping"))
_METHODS = {"identity": "Identity", "mean": "Mean", "mean_std": "MeanStd", "asym_clip": "AsymClip"}
_GROUPINGS = {"state": "Group", "inductive": "Tag", "batch": "Batch"}
_RATIO, _END, _METRIC = (f"{ROLLOUT}.rollout_filter_{name}" for name in ("ratio", "type", "metric"))
# std and std_rev are older names, from before there was a choice of metric.
_ENDS = {"largest": "Largest", "smallest": "Smallest", "std": "Largest", "std_rev": "Smallest"}
_METRICS = {
    "reward_variance": "RewardStd",
    "reward": "RewardMean",
    "entropy_variance": "EntropyStd",
    "entropy": "EntropyMean",
}
_REPLY = f"{ROLLOUT}.response_length"
_DEVICES = "system.CUDA_VISIBLE_DEVICES"


def _environment(draft: ConfigDraft, part: str, path: str) -> list[str]:
    tags = carry_mix(draft, f"es_manager.{part}", path)
    draft.copy(f"seed.{part}", f"{path}.firstSeed")
    for key, name in _TURN_FIELDS.items():
        draft.copy(key, f"{path}.{name}")
    window, length = "agent_proxy.max_context_window", f"{ROLLOUT}.max_model_len"
    draft.put(f"{path}.contextTurns", max(draft.number(window, least=-1), 0) or None, window)
    if (room := draft.number(length) - draft.number(_REPLY)) < 1:
        draft.refuse(length, "leaves no room for a prompt; raise it above response_length")
    draft.put(f"{path}.maxPromptTokens", room, length)
    if draft.get(_TURN_SCORES, bool):
        draft.put(f"{path}.formatPenalty", 0, _TURN_SCORES)
    else:
        draft.copy(_PENALTY, f"{path}.formatPenalty")
    return tags


def _environments(draft: ConfigDraft) -> None:
    tags = _environment(draft, "train", "environment")
    draft.put("benchmarks", [{"name": "environment"}], "es_manager.val.env_configs.tags")
    tags += _environment(draft, "val", "benchmarks.0.environment")
    draft.copy("es_manager.val.env_groups", "benchmarks.0.limit")
    policy.carry_validation(draft, "es_manager.val.group_size")
    entries = dict.fromkeys(key.split(".")[1] for key in draft.matching("custom_envs.*"))
    if unused := [f"custom_envs.{tag}" for tag in entries if tag not in tags]:
        draft.note(Topic.NO_EFFECT, unused, "no group plays it")
    text = "prompts are worded in our own way, and later ones keep replies as they were sampled"
    draft.note(Topic.DIFFERS, (), text)
    if draft.take(key := "enable_response_mask", bool) is False:
        draft.note(Topic.DIFFERS, [key], "only the model's own tokens are trained on, and never the states")


def _advantages(draft: ConfigDraft) -> None:
    if draft.take(_TURN_SCORES, bool):
        draft.put("episodes.advantages", {"credit": "PerStep", "discount": 1}, _TURN_SCORES)
        draft.skip(f"{_METHOD} {_GROUPING} {_PENALTY}", "RAGEN skips these with turn scores")
    elif (method := draft.choice(_METHOD, _METHODS)) != "Identity":
        draft.put("episodes.advantages.method", method, _METHOD)
        draft.put("episodes.advantages.over", draft.choice(_GROUPING, _GROUPINGS), _GROUPING)
        text = "the normalised reward is the advantage; no estimator and no critic follow it"
        draft.note(Topic.DIFFERS, [policy.ESTIMATOR], text)
        draft.skip("algorithm.norm_adv_by_std_in_grpo", "no estimator follows the normalisation")
        return
    else:
        text = "identity left the baseline to RAGEN's estimator, so spec.episodes.advantages does its work"
        draft.note(Topic.DIFFERS, [_METHOD], text)
        draft.skip(_GROUPING, "identity compares no rewards")
    policy.carry_estimator(draft)


def _batch(draft: ConfigDraft) -> int:
    """Returns the sequences that are trained on."""
    groups, size = "es_manager.train.env_groups", "es_manager.train.group_size"
    draft.put("episodes.groups", kept := draft.number(groups), groups)
    draft.put("algorithm.generations", generations := draft.number(size), size)
    draft.kept |= {"episodes.groups", "algorithm.generations", "episodes.filter.share"}
    if (share := draft.number(_RATIO, float, 0, 1)) < 1:
        draft.put("episodes.filter.share", share, _RATIO)
        draft.put("episodes.filter.keep", draft.choice(_END, _ENDS), _END)
        draft.put("episodes.filter.by", draft.choice(_METRIC, _METRICS), _METRIC)
        kept = max(math.floor(share * kept), 1)
    draft.skip(f"{_END} {_METRIC}", "every group is kept")
    return int(kept * generations)


def _gpus(draft: ConfigDraft) -> tuple[int, str]:
    """An evaluation config has only its devices to count."""
    if draft.has(hardware.GPUS) or not draft.has(_DEVICES):
        draft.skip(_DEVICES, "Kubernetes picks the GPUs")
        return draft.number(hardware.GPUS), hardware.GPUS
    return max(len((draft.get(_DEVICES, str) or "").replace(",", " ").split()), 1), _DEVICES


def import_ragen(source: Source, options: Options) -> Imported:
    draft = ConfigDraft(source, options, RAGEN)
    policy.carry_policy(draft)
    draft.copy(_REPLY, "rollout.maxCompletionTokens")
    rewards.refuse_lacking_rewards(draft)
    if key := rewards.function_key(draft):
        draft.refuse(key, "an environment gives its own rewards; remove it, and use a custom environment")
    _environments(draft)
    _advantages(draft)
    schedule.carry_schedule(draft, schedule.carry_updates(draft, _batch(draft)))
    if not (options.steps or draft.has(schedule.BATCHES)):
        draft.note(Topic.ASSUMED, (), "the config gives no length of training; --steps sets its batches")
    hardware.carry_hardware(draft, *_gpus(draft))
    carry_loggers(draft)
    return draft.finish()
