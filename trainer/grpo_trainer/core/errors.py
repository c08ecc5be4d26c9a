"""The errors that end an attempt. `runtime.failures` turns each into a reason for the operator."""

from collections.abc import Sequence

from grpo_api.errors import InputError


class RunFailure(InputError):
    """A cause that only a change to the spec or the data can fix."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class NoChatTemplate(RunFailure):
    def __init__(self) -> None:
        super().__init__(
            "InvalidSpec", "The model has no chat template. Give one in spec.model.chatTemplate."
        )


class SamplerMismatch(RunFailure):
    def __init__(self, finding: str, settings: str | None) -> None:
        """`settings` is the field of the spec that can give vLLM an image and arguments."""
        own = f"{settings}.args, {settings}.image, " if settings else ""
        super().__init__(
            "SamplerMismatch",
            f"{finding}. The run would learn from another model's answers. Look for a setting that changes "
            f"only one of them, in {own}spec.model.attention or trainerArgs.model_init_kwargs, or set "
            "trainerArgs.vllm_model_impl to transformers. If the gap is intended, as with a quantised vLLM, "
            "raise spec.rollout.maxLogprobGap.",
        )


class SidecarError(Exception):
    """vLLM fails in a way that waiting does not fix. The next attempt gets new servers."""


class EpisodesFailed(Exception):
    """Batch after batch has no episode with a reward. What they depend on may come back."""


class Terminated(Exception):
    """A rank got SIGTERM, and all have stopped."""


class PeerLost(Exception):
    """Another rank has gone."""


class NodeCheckFailed(Exception):
    """The check at the start of an attempt has failed. `suspects` has a rank of each node at fault."""

    def __init__(self, message: str, suspects: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.suspects = suspects


class RewardError(Exception):
    """A reward that cannot work, or an outage past its limit. It ends the run.

    `sample` is the position, in the graded batch, of the row at fault, when one row is.
    """

    def __init__(self, message: str, sample: int | None = None) -> None:
        super().__init__(message)
        self.sample = sample


class SandboxUnavailable(RewardError):
    """An outage of the sandbox has outlasted `GradingContext.max_wait_seconds`."""

    @staticmethod
    def given_up(reason: str) -> "SandboxUnavailable":
        return SandboxUnavailable(f"{reason}. Gave up waiting. Check the router and its log.")
