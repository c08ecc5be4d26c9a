"""A recipe's rewards, with their parameters and their sandbox."""

import re
from collections import Counter

from grpo_api.rewards import CODE_REWARDS, DEFAULT_TEST_SECONDS, TEST_CASE_REWARDS
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.fields import coerced
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.open_r1.reward_names import OPEN_R1, named_rewards
from grpo_cli.importing.open_r1.versions import other_script

# Each key: its reward, our parameter, open-r1's default, and ours where that is a constant.
PARAMETERS: dict[str, tuple[str, str, object, object]] = {
    "cosine_min_value_wrong": ("cosine", "minValueWrong", 0, -1),
    "cosine_max_value_wrong": ("cosine", "maxValueWrong", -0.5, -0.5),
    "cosine_min_value_correct": ("cosine", "minValueCorrect", 0.5, 0.5),
    "cosine_max_value_correct": ("cosine", "maxValueCorrect", 1, 1),
    "cosine_max_len": ("cosine", "maxCharacters", 1000, 1000),
    "repetition_n_grams": ("repetition_penalty", "ngramSize", 3, 3),
    "repetition_max_penalty": ("repetition_penalty", "maxPenalty", -1, -1),
    "max_completion_len": ("soft_overlong_punishment", "maxTokens", 16384, None),
    "soft_punish_cache": ("soft_overlong_punishment", "rampTokens", 4096, None),
    "code_language": ("code_format", "language", "python", "python"),
    "code_eval_scoring_mode": ("cf_code", "scoringMode", "weighted_sum", "weighted_sum"),
}
_ROUTERS = ("e2b_router_url", "morph_router_url")
_PROVIDERS = ("code_provider", "ioi_provider")
_PACING = ("parallel_code_exec_per_proc", "code_eval_test_batch_size")


def _parameters(draft: Draft, names: list[str]) -> None:
    for key, (owner, parameter, theirs, ours) in PARAMETERS.items():
        draft.defaults[key] = theirs
        for index in (index for index, name in enumerate(names) if name == owner):
            draft.copy(key, f"rewards.{index}.{parameter}")
            if ours is not None and draft.spec["rewards"][index][parameter] == ours:
                del draft.spec["rewards"][index][parameter]
    draft.leave_out(PARAMETERS, Topic.NO_EFFECT, "no reward of the recipe reads these")
    if "cosine" in names and not draft.has("cosine_min_value_wrong"):
        text = "open-r1's default of 0 is kept, though it favours short wrong answers; -1 favours long ones"
        draft.note(Topic.ASSUMED, ["cosine_min_value_wrong"], text)


def _sandbox(draft: Draft, names: list[str]) -> None:
    if not set(names) & set(CODE_REWARDS):
        draft.leave_out([*_ROUTERS, *_PROVIDERS, *_PACING], Topic.NO_EFFECT, "no reward runs code")
        return
    if draft.get("code_provider", str) == "e2b" and set(names) & set(TEST_CASE_REWARDS):
        draft.put("sandbox.provider", "E2B", "code_provider")
        draft.put("sandbox.secretName", "e2b", "code_provider")
        text = "for E2B, `kubectl create secret generic e2b --from-literal E2B_API_KEY=...`"
        draft.note(Topic.TO_DO, (), text)
    draft.note(
        Topic.DIFFERS,
        [key for key in draft.present([*_ROUTERS, *_PROVIDERS, *_PACING]) if key in draft.unclaimed],
        "programs run in a sandbox that the operator starts for the run. spec.sandbox sets its provider and "
        "how many run at once",
    )
    if set(names) & set(TEST_CASE_REWARDS):
        text = f"a test may take {DEFAULT_TEST_SECONDS} s, and in open-r1 5 s; timeoutSeconds sets it"
        draft.note(Topic.DIFFERS, (), text)


def carry_rewards(draft: Draft) -> None:
    named = named_rewards(draft, other_script(draft))
    names, rewards = [name for name, _ in named], [reward for _, reward in named]
    uses: Counter[str] = Counter()
    for reward in rewards:
        label = reward.get("alias") or re.split("[.:]", reward.get("function") or reward["name"])[-1]
        uses[label] += 1
        if uses[label] > 1:
            reward["alias"] = f"{label}_{uses[label]}"
    draft.put("rewards", rewards, "reward_funcs")
    if (weights := draft.get("reward_weights", list)) is not None and len(weights) != len(names):
        draft.refuse("reward_weights", f"has {len(weights)} weights for {len(names)} rewards; give one each")
    for index, weight in enumerate((weights or [])[: len(names)]):
        if weight is None:
            draft.refuse("reward_weights", f"weight {index + 1} is empty; write a number")
        draft.put(f"rewards.{index}.weight", coerced(weight, {float}), "reward_weights")
    _parameters(draft, names)
    _sandbox(draft, names)
    if any(not reward.get("function", "trl.").startswith("trl.") for reward in rewards):
        text = "put your own rewards' modules in the image, or in a ConfigMap that their configMap names"
        draft.note(Topic.TO_DO, ["reward_funcs"], text)
    if any(reward["name"] != "custom" for reward in rewards):
        theirs = "TRL's" if set(names).isdisjoint(OPEN_R1) else "open-r1's"
        text = f"the rewards close loopholes of {theirs}, so values can differ; see docs/reference/rewards.md"
        draft.note(Topic.DIFFERS, (), text)
