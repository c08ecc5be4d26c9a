"""Turns an episode that has ended into its record, with the blame for an error and what that costs."""

import math
import time
from dataclasses import replace

from grpo_trainer.core.episode import Blame, Episode, Trajectory, Verdict
from grpo_trainer.episodes.play import Job, LiveEpisode


def _blame(live: LiveEpisode, verdict: Verdict) -> Blame | None:
    if live.outage:
        return "service"
    if not verdict.error:
        return None
    # As in any benchmark, a first prompt that is too long counts as unanswered.
    has_played = live.has_called_model or verdict.ending == "PromptTooLong"
    return "task" if verdict.blame == "model" and not has_played else verdict.blame


def _final_trajectory(trajectory: Trajectory, verdict: Verdict, blame: Blame | None) -> Trajectory:
    """Makes a copy, since the code of an episode that has timed out may still write."""
    turns = list(trajectory.steps)
    if blame == "model" and verdict.ending == "Done":
        return replace(trajectory, steps=turns, reward=None, flaw="no_value")
    if blame == "model":
        earned = math.fsum(turn.reward or 0 for turn in turns)
        unpaid = [replace(turn, reward=None) for turn in turns]
        return replace(trajectory, steps=unpaid, reward=min(earned, 0.0), flaw="failed")
    if blame:
        return replace(trajectory, steps=turns, reward=None, flaw=None)
    # A call that nothing waited for can end after each turn has been given its reward.
    return replace(trajectory, steps=[turn for turn in turns if turn.reward is not None] or turns)


def episode_record(
    job: Job, live: LiveEpisode, verdict: Verdict, *, group: int, tries: int, policy_version: int
) -> Episode:
    """`policy_version` stands for an episode that has no turn."""
    blame = _blame(live, verdict)
    trajectories = [_final_trajectory(each, verdict, blame) for each in list(live.trajectories) if each.steps]
    versions = (turn.policy_version for each in trajectories for turn in each.steps)
    return Episode(
        job.task,
        job.tag,
        group,
        min((version for version in versions if version is not None), default=policy_version),
        trajectories,
        verdict.ending,
        verdict.is_success and blame is None,
        dict(verdict.metrics),
        live.outage or verdict.error,
        tries,
        round(time.monotonic() - live.started, 3),
        blame,
        live.end_state,
    )
