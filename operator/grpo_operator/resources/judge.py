"""The keys of a run's judges."""

from collections.abc import Sequence

from grpo_api.contract import Env
from grpo_api.judge_keys import key_variables
from grpo_api.rewards import Reward
from grpo_api.run import Run
from grpo_operator.resources.pods import Variables, from_secret


def client_env(run: Run, rewards: Sequence[Reward]) -> Variables:
    """For a container that grades with these rewards. It gets no other judge's key."""
    needed = {reward.secret_name for reward in rewards}
    return {
        variable: from_secret(secret, Env.JUDGE_KEY.value)
        for secret, variable in key_variables(run.spec.judges).items()
        if secret in needed
    }
