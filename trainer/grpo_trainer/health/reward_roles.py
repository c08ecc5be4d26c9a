"""Which of a run's rewards judges the task, and which only shape the answer. Names are all a log has."""

import re

from grpo_trainer.health.history import History

_SHAPING = re.compile(
    "(?<!in)format|fmt|layout|structure(?!d)|style|tag(?!e)|xml|length|len(_|$)|repetition|overlong"
    "|reasoning_steps|cosine|penalty",
    re.I,
)
_CORRECTNESS = re.compile("acc(ura|_|$)|correct", re.I)
_TASK = re.compile("answer|code|test|exec|equation|exact|solv|verif|success|outcome|end_state", re.I)


def is_shaping(name: str) -> bool:
    return bool(_SHAPING.search(name))


def judges_task(name: str) -> bool:
    return not is_shaping(name) and bool(_CORRECTNESS.search(name) or _TASK.search(name))


def precedence(name: str, weight: float) -> tuple[bool, float, bool, bool]:
    """Of several rewards, the one for which this is greatest says best whether the task was solved."""
    return not is_shaping(name), weight, bool(_CORRECTNESS.search(name)), judges_task(name)


def main_reward(history: History) -> tuple[str, float] | None:
    """The heaviest reward that judges the task and not the form, with its weight."""
    if history.sources:  # one source's reward may stand still while another's rises
        return None
    if history.spec:
        rewards = history.spec.training_rewards
        found = [(each.label, each.weight) for each in rewards if not is_shaping(each.name)]
        found = found or [("success", 1.0)]  # of episodes
    else:
        found = [(name, 1.0) for name in history.rewards if judges_task(name)]
    return max(
        ((name, weight) for name, weight in found if weight > 0 and not is_shaping(name)),
        key=lambda pair: precedence(*pair),
        default=None,
    )


def rival_rewards(history: History) -> list[tuple[str, str]]:
    """Pairs of the main reward and another that a model could earn in its place."""
    if history.sources:
        return []
    names = list(history.rewards)
    if main := main_reward(history):
        others = [name for name in names if name != main[0] and not judges_task(name)]
        return [(main[0], other) for other in others if main[0] in names]
    # No name shows the task, so it is whatever is not form.
    return [(name, form) for name in names if not is_shaping(name) for form in filter(is_shaping, names)]
