"""The shares of time in which the trainer and the samplers wait, from a run's rows to its status."""

import math
from datetime import UTC, datetime, timedelta

import pytest
from rich.console import Console

from grpo_api.status import GpuUsage, Progress, Status
from grpo_api.validation import parse_run
from grpo_cli.display import overview
from grpo_trainer.runtime.journal import Journal
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.storage.run_folder import RunFolder
from health.histories import changed, history_of, timed_rows
from support.runs import make_run, make_spec, retriever_manifest, sft_manifest

SIDECAR = {"workers": {"gpus": 1}}


def recent(rows, **spec):
    return history_of(rows, make_spec(**SIDECAR | spec)).waits.recent()


def test_shares_are_of_the_last_20_batches():
    span = recent(
        timed_rows(50, trainer=0.9) + timed_rows(20, trainer=0.3, grading=0.1, samplers=0.6, first=51)
    )
    assert (span.first_step, span.trainer_share, span.sampler_share) == pytest.approx((51, 0.3, 0.6))


def test_start_of_each_attempt_is_left_out():
    rows = timed_rows(5) + timed_rows(5, first=6, attempt=2)
    assert recent(rows[:1]) is None
    span = recent(changed(rows, (1, 6), {"time/generating": 900}))
    assert (span.batches, span.trainer_share) == (8, 0.5)


def test_steps_that_reuse_a_batch_count_as_work_and_do_not_make_the_share_swing():
    rows = [
        row if row["step"] % 4 == 1 else {"step": row["step"], "loss": 0, "attempt": 1, "time/updating": 30}
        for row in timed_rows(12)
    ]
    shares = [recent(rows[:end], algorithm={"iterations": 4}).trainer_share for end in range(5, 13)]
    assert shares == [0.2] * 8


def test_folder_from_before_servers_were_timed_has_only_the_trainers_share():
    rows = [{name: row[name] for name in row if not name.startswith("samplers/")} for row in timed_rows()]
    span = recent(rows)
    assert (span.trainer_share, span.sampler_share, span.staleness) == (0.5, None, None)


@pytest.mark.parametrize("damage", [None, math.nan, math.inf, -5, "text", 1e300])
def test_damaged_numbers_leave_shares_that_are_shares(damage):
    for name in timed_rows(staleness=1)[0].keys() - {"step"}:
        span = recent(changed(timed_rows(5, staleness=1), [3], {name: damage}))
        assert (0 <= span.trainer_share <= 1, 0 <= span.sampler_share <= 1, span.staleness) == (True, True, 1)


@pytest.mark.parametrize(
    "spec",
    [
        None,
        make_spec(),
        make_spec(**SIDECAR, rollout={"engine": "Colocated"}),
        parse_run(sft_manifest(), "test").spec,
        parse_run(retriever_manifest(), "test").spec,
    ],
)
def test_run_with_no_samplers_of_its_own_has_no_waits(spec):
    history = history_of(timed_rows(), spec)
    assert (history.waits, [name for name in history.curves if name.startswith("waits/")]) == (None, [])


def test_progress_has_the_waits_and_the_finding_and_a_resume_keeps_the_waits(tmp_path):
    run, now = make_run(**SIDECAR, rollout={"overlap": True, "maxStaleness": 2}), 0
    reporter = Reporter(1, clock=lambda: now)
    journal = Journal(run, RunFolder(tmp_path, 1, run.spec), reporter, resumed_step=0)
    reporter.started(0, 100)
    for row in timed_rows(12, samplers=0.4, staleness=2):
        for activity, seconds in (("generating", 45), ("updating", 15)):
            reporter.now(activity)
            now += seconds
        journal.step(row["step"], 100, {name: row[name] for name in row if not name.startswith("time/")})
    resumed = Reporter(2)
    Journal(run, RunFolder(tmp_path, 2, run.spec), resumed, resumed_step=12)
    for progress in (reporter.report().progress, resumed.report().progress):
        assert (progress.trainer_wait_share, progress.sampler_wait_share) == (0.75, 0.4)
        assert (progress.staleness, progress.mean_staleness) == (2, 1)
    assert "TrainerWaits" in [finding.reason for finding in reporter.report().findings]


def shown(status, folder=None):
    console = Console(width=100)
    with console.capture() as captured:
        console.print(overview("demo", status, folder=folder))
    return " ".join(captured.get().split())


def test_status_shows_waits_staleness_and_gpu_hours_only_where_they_are_known(tmp_path):
    progress = Progress(trainer_wait_share=0.42, sampler_wait_share=0.03, staleness=4, mean_staleness=2.26)
    usage = GpuUsage(hours=10, gpus=2, count_time=datetime.now(UTC) - timedelta(hours=1))
    status = Status(progress=progress, gpu_usage=usage)
    assert shown(status).endswith(
        "Waits trainer 42%, samplers 3% Staleness at most 4 steps, 2.3 on average "
        "GPU hours 12.0, with 2 in use"
    )
    assert "GPU hours 10.0" in shown(status, tmp_path)
    assert shown(Status(progress=Progress())) == "demo Pending"
