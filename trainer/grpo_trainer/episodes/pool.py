"""Plays episodes side by side, each at its own pace."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from grpo_api.episodes import Episodes
from grpo_trainer.core.episode import Blame, Episode, Trajectory, Verdict
from grpo_trainer.core.rollout import Sampler, seed_of
from grpo_trainer.episodes.play import Job, Try

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10
_ERRORS_LOGGED = 3


@dataclass(frozen=True)
class Order:
    """One episode to play."""

    job: Job
    group: int
    seed: int


@dataclass(frozen=True)
class Pool:
    limits: Episodes
    with_entropy: bool = False
    on_round: Callable[[int], None] = lambda ended: None
    """Called many times a second, with the number that have ended. What it raises ends all episodes."""
    on_wait: Callable[[str | None], None] = lambda reason: None
    """Called with the reason while nothing asks for the model, and with None when that is over."""
    on_episode: Callable[[int, Episode], None] = lambda position, episode: None
    """Called with each episode as soon as it is final, and with the position of its order."""

    def play(self, orders: Sequence[Order], sampler: Sampler, policy_version: int) -> list[Episode]:
        """In order. What the sampler raises is no episode's fault, and ends them all."""
        waiting = deque((at, 1) for at in range(len(orders)))
        running, played = dict[int, tuple[Try, int]](), dict[int, Episode]()
        failed: dict[int, tuple[Try, Episode]] = {}
        """The last try of each episode that is being tried again."""
        asked_at, is_waiting, errors = time.monotonic(), False, 0
        try:
            while waiting or running:
                while waiting and len(running) < self.limits.max_concurrent:
                    at, number = waiting.popleft()
                    order, seed = orders[at], seed_of(orders[at].seed, 1)
                    attempt = Try(
                        order.job,
                        sampler,
                        group=order.group,
                        seed=seed,
                        with_entropy=self.with_entropy,
                        earlier=failed[at][0] if at in failed else None,
                    )
                    running[at] = attempt, number
                self.on_round(len(played))
                # A wait for the sandbox has a reason of its own, which the grader gives.
                if sampler.pump() or all(attempt.stopwatch.is_paused for attempt, _ in running.values()):
                    asked_at = time.monotonic()
                if is_waiting != (is_waiting := time.monotonic() - asked_at > _QUIET_SECONDS):
                    self.on_wait(self._reason() if is_waiting else None)
                for at, (attempt, number) in list(running.items()):
                    if (verdict := attempt.verdict or self._lateness(attempt)) is None:
                        continue
                    running.pop(at)[0].stop()
                    if verdict.error and (errors := errors + 1) <= _ERRORS_LOGGED:
                        logger.warning("An episode of %s failed: %s", orders[at].job.task, verdict.error)
                    episode = _episode(orders[at], attempt, verdict, number, policy_version)
                    _, before = failed.pop(at, (None, None))
                    if before and before.blame == "model" and not _repeats(attempt, episode):
                        played[at] = replace(before, tries=number)
                    elif number < self.limits.tries and _may_pass(episode):
                        failed[at] = attempt, episode
                        waiting.appendleft((at, number + 1))
                    else:
                        played[at] = episode
                    if at in played:
                        self.on_episode(at, played[at])
        finally:
            for attempt, _ in running.values():
                attempt.stop()
            if is_waiting:
                self.on_wait(None)
        return [played[at] for at in range(len(orders))]

    def _reason(self) -> str:
        return (
            "Episodes are busy in the code of their environment or workflow. Each has up to "
            f"{self.limits.timeout_seconds} s (spec.episodes.timeoutSeconds)."
        )

    def _lateness(self, attempt: Try) -> Verdict | None:
        if attempt.stopwatch.seconds <= (limit := self.limits.timeout_seconds):
            return None
        return Verdict("TimedOut", error=f"It did not end in {limit} s (spec.episodes.timeoutSeconds).")


def _may_pass(episode: Episode) -> bool:
    return episode.ending == "Error" or (episode.blame == "service" and episode.ending != "TimedOut")


def _repeats(attempt: Try, episode: Episode) -> bool:
    """Whether a try has judged the same replies anew. With other replies it would be a second chance."""
    return attempt.has_replayed_all and episode.is_judged


def _blame(attempt: Try, verdict: Verdict) -> Blame | None:
    if attempt.outage:
        return "service"
    if not verdict.error:
        return None
    # As in any benchmark, a first prompt that is too long counts as unanswered.
    has_played = attempt.has_asked or verdict.ending == "PromptTooLong"
    return "task" if verdict.blame == "model" and not has_played else verdict.blame


def _settled(trajectory: Trajectory, verdict: Verdict, blame: Blame | None) -> Trajectory:
    """A copy, since the thread of an episode that has timed out may still write."""
    steps = list(trajectory.steps)
    if blame == "model" and verdict.ending == "Done":
        return replace(trajectory, steps=steps, reward=None, flaw="no_value")
    if blame == "model":
        earned = math.fsum(step.reward or 0 for step in steps)
        unpaid = [replace(step, reward=None) for step in steps]
        return replace(trajectory, steps=unpaid, reward=min(earned, 0.0), flaw="failed")
    if blame:
        return replace(trajectory, steps=steps, reward=None, flaw=None)
    # A call that nothing waited for can end after each step has been given its reward.
    return replace(trajectory, steps=[step for step in steps if step.reward is not None] or steps)


def _episode(order: Order, attempt: Try, verdict: Verdict, tries: int, policy_version: int) -> Episode:
    blame = _blame(attempt, verdict)
    trajectories = [_settled(each, verdict, blame) for each in list(attempt.trajectories) if each.steps]
    return Episode(
        order.job.task,
        order.job.tag,
        order.group,
        policy_version,
        trajectories,
        verdict.ending,
        verdict.is_success and blame is None,
        dict(verdict.metrics),
        attempt.outage or verdict.error,
        tries,
        round(time.monotonic() - attempt.started, 3),
        blame,
    )
