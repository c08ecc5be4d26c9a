"""Says what the code of an environment or a workflow raised, and whose fault that is."""

from grpo_api.errors import Outage
from grpo_trainer.core.episode import Blame, Verdict
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.rewards.custom.exceptions import failure_of


def error_summary(error: BaseException) -> str:
    """Gives the error's type, its message without secrets, and the innermost line of the user's own."""
    return failure_of(error).summary.removeprefix("raised ")


def _blame(error: BaseException) -> Blame:
    if isinstance(error, BaseExceptionGroup):
        return "service" if "service" in map(_blame, error.exceptions) else "model"
    if isinstance(error, Outage | SandboxUnavailable) or failure_of(error).kind == "outage":
        return "service"
    return "task" if isinstance(error, RewardError) else "model"


def error_verdict(error: BaseException) -> Verdict:
    return Verdict("Error", error=error_summary(error), blame=_blame(error))
