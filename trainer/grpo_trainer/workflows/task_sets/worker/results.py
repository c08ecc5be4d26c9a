"""Reads the rewards of an episode, and tells an outage from any other failure."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import verifiers.v1 as vf

from grpo_trainer.rewards.custom.outages import is_network_outage
from grpo_trainer.workflows.task_sets.protocol import Failure, Played, Scored
from grpo_trainer.workflows.task_sets.worker.link import PLAYING, Playing

_MAX_MESSAGE_CHARS = 800


def keep_errors(env: Any) -> None:
    """Has each episode keep its exceptions. The library keeps only their text, which the model can shape."""
    record = vf.Trace.record_error

    def record_and_keep(trace: Any, error: Exception) -> None:
        if playing := PLAYING.get(None):
            playing.errors.setdefault(trace.id, error)
        record(trace, error)

    def keeping(hook: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
        async def call(*arguments: Any) -> None:
            try:
                await hook(*arguments)
            except Exception as error:
                PLAYING.get().errors[None] = error
                raise

        return call

    vf.Trace.record_error = record_and_keep
    env.setup, env.run, env.finalize = map(keeping, (env.setup, env.run, env.finalize))


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_outage, error.exceptions))
    if isinstance(error, vf.ProviderError):
        return bool(error.status_code == 429 or error.status_code >= 500)
    if isinstance(error, vf.InterceptionError):
        return True
    if isinstance(error, vf.RolloutError):
        # A hook that raises reaches the harness as a 502, and the library makes that its cause.
        return not isinstance(error.__cause__, vf.HarnessError) and _is_outage(error.__cause__)
    return is_network_outage(error)


def failure_of(error: BaseException) -> Failure:
    shown = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error
    return Failure(f"{type(shown).__name__}: {shown}"[:_MAX_MESSAGE_CHARS], _is_outage(error))


def _failure_in(trace: Any, playing: Playing) -> Failure | None:
    if error := playing.errors.get(trace.id):
        return failure_of(error)
    # Only an agent that runs out of time is still scored in full.
    if not trace.ok or (trace.is_timeout and trace.stop_condition != "agent_timeout"):
        return Failure(f"The agent {trace.agent.name} ended with {trace.stop_condition}.")
    for name, reward in trace.rewards.items():
        if reward is None or not math.isfinite(reward.value):
            return Failure(f"The reward {name} gave no finite number.")
    return None


def _scored(trace: Any, playing: Playing) -> Scored:
    failure = _failure_in(trace, playing)
    rewards = {} if failure else {str(name): float(each.score) for name, each in trace.rewards.items()}
    metrics = {
        str(name): float(value)
        for name, value in trace.metrics.items()
        if value is not None and math.isfinite(value)
    }
    reward = float(trace.reward) if rewards else None
    return Scored(trace.id, trace.agent.trainable, reward, rewards, metrics, trace.stop_condition, failure)


def played(episode: Any, playing: Playing) -> Played:
    failure = None
    if error := playing.errors.get(None):
        failure = failure_of(error)
    elif episode.last_error:
        failure = Failure(episode.last_error.message)
    return Played(playing.number, [_scored(trace, playing) for trace in episode.traces], failure)
