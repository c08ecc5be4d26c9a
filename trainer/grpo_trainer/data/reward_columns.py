"""The columns that rewards read."""

from collections.abc import Sequence

from grpo_api.rewards import Reward

COUNTDOWN_COLUMNS = ("nums", "target")
_FIXED_COLUMNS = {
    "cf_code": ("official_tests",),
    "ioi_code": ("id", "grader_files"),
    "countdown": COUNTDOWN_COLUMNS,
}


def required_columns(rewards: Sequence[Reward]) -> dict[str, str]:
    """Each column that the data must have, with the label of a reward that needs it."""
    return {column: reward.label for reward in reversed(rewards) for column in columns_of(reward)}


def columns_of(reward: Reward) -> tuple[str, ...]:
    return (reward.data_column,) if reward.data_column else _FIXED_COLUMNS.get(reward.name, ())
