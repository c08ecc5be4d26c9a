"""Carries over how verl by itself grades: a function or its built-in rules, and DAPO's penalty and filter."""

from grpo_api.base import Json
from grpo_api.training import DynamicSampling
from grpo_cli.importing.fields import maximum
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl import rewards
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.plain_keys import FILTER

BUILT_IN = "grpo_trainer.rewards.verl:by_data_source"
_SECONDS_TO_COMPARE = 10
_MOST_ROUNDS = maximum(DynamicSampling, "maxRounds")
# A wrong answer earns at most 0, and a right one more until the penalty has taken a whole point.
_ANY_GAIN = 1e-6
_BY_REWARD, _BY_ANSWER = ("reward", "seq_reward", "seq_final_reward"), ("acc", "score")


def _main_reward(draft: ConfigDraft, place: str) -> Json:
    if key := rewards.function_key(draft):
        return rewards.custom_reward(draft, key, f"{place}rewards[0]")
    if not any(path.startswith(("rewards", "mixture.0.rewards")) for path in draft.options.fields):
        text = (
            "rows are graded by their data_source, with verl's rules for GSM8K, MATH, DAPO-Math, AIME and "
            "Numina. Any other, such as code, is an error, so check yours with `grpo preflight`"
        )
        draft.note(Topic.TO_DO, (), text)
        text = "except for GSM8K, answers are compared by value as for accuracy, and not by verl's spellings"
        draft.note(Topic.DIFFERS, (), text)
    return {"name": "custom", "function": BUILT_IN, "timeoutSeconds": _SECONDS_TO_COMPARE}


def _overlong_penalty(draft: ConfigDraft) -> Json | None:
    if not (switches := [key for key in draft.matching(rewards.OVERLONG) if draft.take(key, bool)]):
        return None
    for key in switches[1:]:
        draft.refuse(key, f"{switches[0]} turns the same penalty on; keep one")
    managers = {draft.take(key, str) for key in rewards.MANAGERS} - {None}
    if managers and "dapo" not in managers:
        draft.refuse(switches[0], "only the reward manager dapo applies this; name that, or turn this off")
    elif not managers and switches[0].endswith("_cfg.enable"):
        text = "the reward manager is dapo; with main_ppo's default, naive, verl does not apply this penalty"
        draft.note(Topic.ASSUMED, switches, text)
    section = switches[0].removesuffix(".enable")
    penalty = {
        "name": "soft_overlong_punishment",
        "weight": draft.number(f"{section}.penalty_factor", float, 0, 1000),
        "rampTokens": draft.number(f"{section}.len"),
    }
    if draft.has(limit := f"{section.rpartition('.')[0]}.max_resp_len"):
        penalty["maxTokens"] = draft.number(limit)
    return penalty


def graded(draft: ConfigDraft, place: str) -> Json:
    """Gives the workflow and the rewards of a data set. `place` is where notes find them in the manifest."""
    rewards.refuse_reward_models(draft)
    reward, penalty = _main_reward(draft, place), _overlong_penalty(draft)
    draft.account_for(*rewards.MANAGERS)
    draft.skip("*.overlong_buffer* *.max_resp_len", "the penalty is off, or these only steer its logs")
    text = "left out, as verl's reward manager does not run here"
    draft.skip("reward_model.reward_kwargs.* reward.reward_kwargs.*", text, Topic.DIFFERS)
    workflow: Json = {"name": "single_turn"}
    if penalty and reward["function"] == BUILT_IN:
        workflow["successReward"] = _ANY_GAIN
        if penalty["weight"] > 1:
            text = "a right answer that loses 1 or more to this penalty counts as no success"
            draft.note(Topic.DIFFERS, draft.matching(rewards.OVERLONG), text)
    return {"workflow": workflow, "rewards": [reward, *filter(None, [penalty])]}


def carry_filter(draft: ConfigDraft) -> bool:
    """Returns whether groups with equal results are replaced."""
    switch, metric, rounds = (f"{FILTER}.{name}" for name in ("enable", "metric", "max_num_gen_batches"))
    if not draft.take(switch, bool):
        return False
    name = draft.choice(metric, {each: each for each in (*_BY_ANSWER, *_BY_REWARD)})
    is_own = bool(rewards.function_key(draft))
    has_penalty = any(draft.get(key, bool) for key in draft.matching(rewards.OVERLONG))
    is_by_reward = name in _BY_REWARD or (name == "score" and not has_penalty)
    if is_own and not is_by_reward:
        text = "a group is kept if only some of its rewards reach the workflow's successReward, which is 1"
        draft.note(Topic.DIFFERS, [metric], text)
    batches = draft.number(rounds, least=-1)
    sampling = {
        "needs": "UnequalRewards" if is_by_reward else "MixedSuccess",
        "maxRounds": min(batches, _MOST_ROUNDS) if batches > 0 else _MOST_ROUNDS,
    }
    draft.put("algorithm.dynamicSampling", sampling, switch)
    text = f"a batch is refilled at most {sampling['maxRounds']} times, in rounds that are sized for you, "
    keys = draft.present([rounds, "data.gen_batch_size"])
    draft.note(Topic.DIFFERS, keys, f"{text}and is then trained on as it is")
    return True
