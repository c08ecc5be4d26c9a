"""The variables that carry judges' keys from their Secrets to the processes that grade."""

from collections.abc import Iterable, Mapping

from grpo_api.contract import Env
from grpo_api.rewards import Reward


def key_variables(rewards: Iterable[Reward]) -> dict[str, str]:
    """Gives a variable for each Secret that the rewards name: JUDGE_API_KEY, JUDGE_API_KEY_2 and so on.

    Both ends must pass the same rewards. For a run, those are `RunSpec.judges`.
    """
    secrets = dict.fromkeys(reward.secret_name for reward in rewards if reward.secret_name)
    return {
        secret: f"{Env.JUDGE_KEY}_{number}" if number > 1 else Env.JUDGE_KEY.value
        for number, secret in enumerate(secrets, 1)
    }


def judge_keys(rewards: Iterable[Reward], env: Mapping[str, str]) -> dict[str, str]:
    """Reads the keys, by the name of their Secret. One whose variable is not set is empty."""
    return {secret: env.get(variable, "") for secret, variable in key_variables(rewards).items()}
