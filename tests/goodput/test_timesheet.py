"""Rank 0's timesheet outlives its attempt, and the report and `grpo status` show it."""

import json
from datetime import UTC, datetime

import pytest
from rich.console import Console

from grpo_api.goodput import Goodput, Timesheet
from grpo_api.status import Status
from grpo_cli.display import overview
from grpo_cli.report.page import page
from grpo_cli.report.runs import read_runs
from grpo_trainer.runtime.journal import Journal
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.storage.run_folder import RunFolder
from support.runs import make_run

RUN = make_run(logging={"tensorboard": False})


class Rank:
    """It resumes from `step`, after 10 s of loading."""

    def __init__(self, root, attempt, step=0):
        self.time, self.folder = 0, RunFolder(root, attempt, RUN.spec)
        self.reporter = Reporter(attempt, clock=lambda: self.time, stall_seconds=900)
        self.time += 10
        (root / "attempt").write_text(str(attempt))
        self.folder._forget_steps_after(step)
        self.journal = Journal(RUN, self.folder, self.reporter, resumed_step=step)
        self.reporter.started(step, 10)
        self.reporter.now("updating")

    def step(self, step, seconds):
        self.time += seconds
        self.reporter.beat()
        self.journal.step(step, 10, {"loss": 1.0})
        self.reporter.keep_time()

    @property
    def parts(self):
        return {
            part: seconds for part, seconds in self.reporter.report().timesheet.parts().items() if seconds
        }


def test_next_attempt_moves_lost_steps_to_redone_and_a_last_hang_to_stalls(tmp_path):
    first = Rank(tmp_path, 1)
    for step in (1, 2, 3):
        first.step(step, 20)
    first.time += 600
    first.reporter.keep_time()
    assert Rank(tmp_path, 2, step=1).parts == {"StartUp": 20, "Kept": 20, "Redone": 40, "Stalls": 600}


def test_step_in_which_the_process_was_frozen_stays_a_stall_after_a_resume(tmp_path):
    first = Rank(tmp_path, 1)
    first.step(1, 20)
    first.step(2, 5000)
    assert Rank(tmp_path, 2, step=2).parts == {"StartUp": 20, "Kept": 20, "Stalls": 5000}


@pytest.mark.parametrize(
    "text", [None, '{"keptSec', '{"keptSeconds": 1e300, "time": "2026-01-01T00:00:00Z"}']
)
def test_folder_with_no_sound_timesheet_is_counted_from_its_metrics(tmp_path, text):
    Rank(tmp_path, 1).step(1, 20)
    (tmp_path / "timesheet.json").unlink()
    if text:
        (tmp_path / "timesheet.json").write_text(text)
    assert Rank(tmp_path, 2, step=1).parts == {"StartUp": 20, "Kept": 20}


def test_attempt_that_was_superseded_leaves_the_timesheet_alone(tmp_path):
    old, _ = Rank(tmp_path, 1), Rank(tmp_path, 2)
    old.time += 50
    old.reporter.keep_time()
    assert Timesheet.model_validate_json((tmp_path / "timesheet.json").read_text()).kept_seconds == 0


def test_report_and_status_show_the_parts(tmp_path):
    Rank(tmp_path, 1).step(1, 30)
    assert "Goodput is 75.0% of the time in which rank 0 ran" in page(read_runs([tmp_path]))
    parts = {"Kept": 30, "StartUp": 20, "Stalls": 6, "Redone": 3, "Saves": 1}
    status = Status(goodput=Goodput(count_time=datetime.now(UTC)).with_parts(parts, unsaved=0))
    (tmp_path / "run.json").write_text(json.dumps({"status": status.to_json()}))
    assert "Goodput is 50.0% of the time in which training pods" in page(read_runs([tmp_path]))
    with (console := Console(width=200)).capture() as shown:
        console.print(overview("demo", status))
    assert "50.0% of 1m; start-up 33.3%, stalls 10.0%, redone steps 5.0%, saves 1.7%" in shown.get()
