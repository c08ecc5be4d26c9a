"""Each part has a heartbeat of its own, so that a busy one cannot hide one that hangs."""

import pytest

from grpo_trainer.runtime.progress import Reporter


@pytest.mark.parametrize(
    ("activity", "part", "counts"),
    [
        ("generating", "sampler", True),
        ("generating", "rewards", True),
        ("grading", "rewards", True),
        ("grading", "sampler", False),
        ("updating", "sampler", False),
        ("updating", "rewards", False),
        ("saving", "sampler", False),
    ],
)
def test_work_of_a_part_counts_only_while_the_loop_waits_for_it(activity, part, counts):
    time = [0]
    reporter = Reporter(1, clock=lambda: time[0])
    reporter.now(activity)
    time[0] = 100
    reporter.heartbeat(part)()
    assert reporter.report().idle_seconds == (0 if counts else 100)


def test_wait_of_a_batch_that_runs_ahead_does_not_excuse_the_learner():
    reporter = Reporter(1)
    reporter.now("updating")
    reporter.waiting("The sandbox is down.")
    assert reporter.report().progress.waiting is None
    reporter.now("generating")
    assert reporter.report().progress.waiting == "The sandbox is down."


def test_grader_that_answers_does_not_end_the_wait_for_servers():
    first, second = Reporter(1, 0), Reporter(1, 1)
    second.waiting("No server is ready.", lacks="Samplers")
    second.waiting(None, lacks="Grader")
    first.hear(second.pulse())
    progress = first.report().progress
    assert (progress.waiting, progress.waiting_for) == ("No server is ready.", "Samplers")
    assert [first.take_outage(), first.take_outage()] == [{"outage": 1}, {}]


def test_outage_marks_every_step_that_it_reaches_and_slow_code_marks_none():
    reporter = Reporter(1)
    reporter.waiting("Episodes are busy.")
    reporter.waiting("The sandbox is down.", lacks="Grader")
    marks = [reporter.take_outage(), reporter.take_outage()]
    reporter.waiting(None, lacks="Grader")
    assert [bool(mark) for mark in (*marks, reporter.take_outage(), reporter.take_outage())] == [1, 1, 1, 0]
