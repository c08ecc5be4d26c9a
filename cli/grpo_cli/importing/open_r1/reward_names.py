"""Which rewards a recipe names, in open-r1's words or TRL's. One that has no counterpart here is refused."""

import difflib
import re
from typing import get_args

from grpo_api.base import IDENTIFIER, Json
from grpo_api.credentials import is_secret_key
from grpo_api.rewards import RewardName
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.notes import Topic

OPEN_R1 = [name for name in get_args(RewardName) if name not in ("custom", "judge")]
TRL: dict[str, Json] = {
    "accuracy_reward": {"name": "accuracy"},
    # `accuracy` also pays an answer that no thinking precedes, so TRL's own function runs.
    "reasoning_accuracy_reward": {"name": "custom", "function": "trl.rewards:reasoning_accuracy_reward"},
    # Unlike `format`, it asks for no <answer> tags and no line breaks.
    "think_format_reward": {
        "name": "format",
        "alias": "think_format",
        "pattern": "<think>(?!.*<think>).*</think>.*",
    },
    # The lengths are fixed in TRL's script.
    "get_soft_overlong_punishment": {
        "name": "soft_overlong_punishment",
        "maxTokens": 1280,
        "rampTokens": 256,
    },
}
_TRL_MODULE = re.compile(r"^trl\.rewards(\.\w+_rewards)?\.")
_DOTTED = rf"{IDENTIFIER}(\.{IDENTIFIER})*"
_FUNCTION = re.compile(rf"(?P<module>{_DOTTED})(:(?P<path>{_DOTTED})|\.(?P<name>(?!py$){IDENTIFIER}))")
# Keys of TRL's scripts and of forks that bring a reward of their own, and do not merely tune one.
_NAMES_A_REWARD = re.compile(
    r"reward_?(model|func|fn|path|name|url|server|api|adapter|module|script|plugin|class|type)|custom_reward"
    r"|^rewards?$|(^|_)[op]?rm(_model)?(_name|_path|_url|$)|^(judge|verifier)(_model\w*|_url)?$",
    re.I,
)
_OWN = "as module:function, and bring its code as docs/reference/rewards.md says"


def _trl_name(entry: str) -> str | None:
    return name if (name := _TRL_MODULE.sub("", entry)) in TRL else None


def is_for_trl_script(draft: Draft) -> bool:
    """Only TRL's own script takes TRL's names and dotted paths."""
    entries = [str(entry) for entry in draft.get("reward_funcs", list) or ()]
    is_trl = any(_trl_name(entry) or ("." in entry and ":" not in entry) for entry in entries)
    return is_trl and set(entries).isdisjoint(OPEN_R1)


def _reward(entry: object) -> Json | None:
    if not isinstance(entry, str):
        return None
    if entry in OPEN_R1:
        return {"name": entry}
    if name := _trl_name(entry):
        return dict(TRL[name])
    if (found := _FUNCTION.fullmatch(entry)) and not _TRL_MODULE.match(entry) and ".py:" not in entry:
        return {"name": "custom", "function": f"{found['module']}:{found['path'] or found['name']}"}
    return None


def _why_not(entry: object) -> str:
    if not isinstance(entry, str):
        return "an entry is not a name. List names only, and give their weights in reward_weights"
    name = entry[:80]
    if re.search(r"\.py(:|$)", entry):
        return f"{name}: this is a file. Name the function in it {_OWN}"
    if "/" in entry:
        return f"{name}: a reward model is not run here. Name a function that calls it, {_OWN}"
    if _TRL_MODULE.match(entry):
        return f"{name}: not a reward of TRL's script, which has {', '.join(TRL)}. Name your own {_OWN}"
    near = difflib.get_close_matches(name.lower().removesuffix("_reward"), OPEN_R1, 1, 0.8)
    near = difflib.get_close_matches(name.lower(), TRL, 1, 0.85) or near
    return (
        f"{name}: not a reward of open-r1 or TRL{f' (did you mean {near[0]}?)' if near else ''}. Write a "
        f"fork's own {_OWN}. The built-in ones are {', '.join([*OPEN_R1, *TRL])}"
    )


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _names_a_reward(key: str, value: object) -> bool:
    return bool(_NAMES_A_REWARD.search(key)) or (key.lower().endswith("rewards") and _is_names(value))


def _refuse_other_keys(draft: Draft) -> bool:
    """Returns whether another key names a reward. Without reward_funcs, any key about rewards may."""
    is_listed, is_found = draft.has("reward_funcs"), False
    for key, value in draft.source.values.items():
        if key in ("reward_funcs", "reward_weights", "scale_rewards") or not value or is_secret_key(key):
            continue
        if difflib.get_close_matches(key[:100].lower(), ["reward_funcs", "reward_functions"], 1, 0.85):
            draft.refuse(key, "is not read, so its rewards would be lost; name them in reward_funcs")
            is_found = True
        elif _names_a_reward(key, value) or (not is_listed and "reward" in key.lower()):
            named = " or ".join(value) if _is_names(value) else value
            # An address may hold a password.
            what = named[:80] if isinstance(named, str) and "://" not in named else "this"
            kind = "reward model" if re.search(r"model|rm(_|$)", key, re.I) else "reward"
            draft.refuse(
                key,
                f"{what} is a {kind} that cannot be carried over, and no other takes its place. Remove the "
                f"key. In reward_funcs, name a function that gives its values, {_OWN}",
            )
            is_found = True
    return is_found


def _defaults(draft: Draft, other_script: str | None) -> list[str]:
    if other_script:
        draft.refuse(
            "reward_funcs",
            f"is missing, and {other_script} shows a script other than open-r1's, with rewards in its code "
            "or on its command line; name them, your own as module:function, as in "
            "--set 'reward_funcs=[accuracy, my_rewards:score]'",
        )
    # dataset_configs is from before tag_count, and lives on in forks of that time, such as X-R1.
    names = ["accuracy", "format"] if draft.has("dataset_configs") else ["accuracy", "format", "tag_count"]
    text = f"not set, so open-r1's {', '.join(names)}; if your script had others, name them with --set"
    draft.note(Topic.ASSUMED, ["reward_funcs"], text)
    return names


def named_rewards(draft: Draft, other_script: str | None) -> list[tuple[str, Json]]:
    """Each entry of reward_funcs, with the reward that it becomes.

    `other_script` is what shows that open-r1's default rewards do not apply, if anything does.
    """
    is_elsewhere = _refuse_other_keys(draft)
    if draft.has("reward_funcs"):
        entries = draft.get("reward_funcs", list) or []
    else:
        entries = [] if is_elsewhere else _defaults(draft, other_script)
    rewards = [(entry, _reward(entry)) for entry in entries]
    if reasons := dict.fromkeys(_why_not(entry) for entry, reward in rewards if reward is None):
        draft.refuse("reward_funcs", ". ".join(reasons))
    return [(str(entry), reward or {"name": "custom"}) for entry, reward in rewards]
