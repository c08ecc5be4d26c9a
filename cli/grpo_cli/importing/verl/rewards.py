"""The rewards that a config of verl names. Each is carried over or refused, and none is replaced."""

import re
from pathlib import PurePosixPath

from grpo_api.base import IDENTIFIER, Json
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl.draft import ConfigDraft

# Newer versions of verl keep both sections below `reward`.
_PARENTS = ("", "reward.")
MANAGERS = ("reward_model.reward_manager", "reward.reward_manager.name", "reward_manager.name")
# Any other is a fork's own, which may compute rewards itself. RAGEN's passes on those of its environments.
_KNOWN_MANAGERS = (None, "naive", "prime", "dapo", "batch", "dummy")
_OWN = "from a custom reward or workflow, as docs/reference/rewards.md and docs/reference/agents.md show"
OVERLONG = "*.overlong_buffer.enable *.overlong_buffer_cfg.enable"


def refuse_reward_models(draft: ConfigDraft) -> None:
    """Refuses a fork's reward manager too."""
    for section in (f"{parent}reward_model" for parent in _PARENTS):
        if draft.take(key := f"{section}.enable", bool):
            name = draft.get(f"{section}.model.path", str) or draft.get(f"{section}.model_path", str)
            model = f"the reward model {name[:200]}" if name and "://" not in name else "a reward model"
            draft.refuse(key, f"{model} is not run here; turn it off, and call yours {_OWN}")
    for key in MANAGERS:
        if (manager := draft.get(key, str)) not in _KNOWN_MANAGERS:
            draft.refuse(key, f"{manager[:80]} is not known here; remove it, and call its rewards {_OWN}")


def refuse_lacking_rewards(draft: ConfigDraft) -> None:
    refuse_reward_models(draft)
    for key in draft.matching(OVERLONG):
        if draft.take(key, bool):
            fix = "turn it off, and add the reward soft_overlong_punishment to the manifest"
            draft.refuse(key, f"this penalty is not carried over; {fix}")
    for key in draft.matching("rllm.*.reward_fn* rllm.*.reward_func*"):
        if draft.source.values[key]:
            draft.refuse(key, f"rLLM's reward functions do not run here; remove it, and call yours {_OWN}")


def function_key(draft: ConfigDraft) -> str | None:
    """The key with the file of the config's own reward function, if it has one."""
    keys = (f"{parent}custom_reward_function.path" for parent in _PARENTS)
    return next((key for key in keys if draft.get(key, str)), None)


def custom_reward(draft: ConfigDraft, key: str, place: str = "spec.rewards[0]") -> Json:
    section, path = key.removesuffix(".path"), draft.take(key, str)
    if path.startswith("pkg://"):
        module = path.removeprefix("pkg://").replace("/", ".")
    else:
        module = PurePosixPath(path.replace("\\", "/")).stem
    if not all(re.fullmatch(IDENTIFIER, part) for part in module.split(".")):
        draft.refuse(key, "Python cannot import a file of this name; rename it, as in my_reward.py")
    for each in draft.matching(f"{section}.reward_kwargs.*"):
        draft.refuse(each, "a reward is given no arguments of its own; make this the function's default")
    for each in MANAGERS:
        if draft.take(each, str) == "batch":
            fix = "give the function verl's usual signature, for one completion, and remove this"
            draft.refuse(each, f"this manager calls the function in a way of its own; {fix}")
    text = f"put {module} in the image, or in a ConfigMap that {place}.configMap names"
    draft.note(Topic.TO_DO, [key], text)
    return {"name": "custom", "function": f"{module}:{draft.take(f'{section}.name', str) or 'compute_score'}"}
