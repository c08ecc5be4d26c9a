"""Plays a schedule of faults on the test cluster, and checks that nothing was lost."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass

from campaign.pacing import running_pacer
from campaign.runs import LockStep, Pooled
from campaign.schedule import ROUNDS_AN_EXPORT, Round
from campaign.strikes import Strikes
from cluster.harness import NODE_IP
from support.hub_standin import running_hub
from support.s3_server import S3Server

_STEPS_A_ROUND, _SPARE_STEPS = 6, 30


@dataclass(frozen=True)
class Outcome:
    round: Round | None
    """None for the steps between two rounds."""
    pause_seconds: float
    """The longest that either run took from one step's reward to the next's."""
    handover_seconds: float | None = None


def _train(team, subjects, *, more, at_least=0):
    goals = {subject: max(subject.pace.step + more, at_least) for subject in subjects}
    for subject, goal in goals.items():
        assert goal < subject.steps, f"{subject.name} has no steps left for the faults"
        subject.pace.allow(goal)
    for subject, goal in goals.items():
        deadline = time.monotonic() + 900
        while not subject.pace.until(lambda: subject.pace.step >= goal, 10):  # noqa: B023
            status = team.status(subject.name)
            assert status.get("phase") != "Failed", status
            assert time.monotonic() < deadline, f"{subject.name} does not go on: {status}"


def _longest_pause(subjects):
    return max([subject.pace.longest_pause() for subject in subjects])


def _play_round(team, subjects, strikes, round_):
    aimed = [strikes.aim(kind, round_.victim) for kind in round_.kinds]
    for subject in subjects:
        subject.note(team.status(subject.name))
    for subject in subjects:
        subject.pace.allow(subject.pace.step + 2)
    strikes.handover_seconds = None
    time.sleep(round_.delay)
    with ExitStack() as stack:
        for strike in aimed:
            stack.enter_context(strike)
        for subject in subjects:  # so that a step meets the fault
            subject.pace.allow(subject.pace.step + 1)
        time.sleep(round_.seconds)
    _train(team, subjects, more=1)
    return Outcome(round_, _longest_pause(subjects), strikes.handover_seconds)


def play(team, rounds, on_outcome=lambda _: None):
    """Returns the outcomes, and the last status of each run."""
    steps, every = len(rounds) * _STEPS_A_ROUND + _SPARE_STEPS, ROUNDS_AN_EXPORT * _STEPS_A_ROUND
    (folder := team.folder / "s3").mkdir()
    with S3Server(folder, NODE_IP) as s3, running_hub(NODE_IP) as hub, running_pacer(NODE_IP) as pacer:
        subjects = lock_step, pooled = LockStep(team, pacer, steps, every), Pooled(team, pacer, steps, every)
        strikes, outcomes = Strikes(team, pacer, s3, hub), []
        lock_step.start(s3, hub)
        pooled.start()
        _train(team, subjects, more=3)
        for number, round_ in enumerate(rounds):
            _longest_pause(subjects)
            before = lock_step.pace.step
            _train(team, subjects, more=0, at_least=number * _STEPS_A_ROUND)
            if lock_step.pace.step > before:
                outcomes.append(Outcome(None, _longest_pause(subjects)))
            outcomes.append(_play_round(team, subjects, strikes, round_))
            on_outcome(outcomes[-1])
        lock_step.start_undisturbed()
        for subject in subjects:
            subject.pace.allow(math.inf)
        statuses = {subject.name: team.until_phase("Succeeded", subject.name, 3600) for subject in subjects}
        for subject in subjects:
            subject.note(statuses[subject.name])
            subject.check(statuses[subject.name])
        assert strikes.are_all_struck
    return outcomes, statuses
