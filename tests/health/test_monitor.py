import math

from grpo_trainer.health import Monitor, diagnose, load_history
from health.histories import append_rows, changed, flat, noisy_rows, write_folder, write_score
from support.runs import make_spec

SPEC = {"training": {"maxSteps": 130}, "checkpoints": {"every": 500}}


def test_monitor_finds_what_the_doctor_finds_across_a_restart(tmp_path):
    rows = noisy_rows(130, lambda at: 0.1 + 0.6 * at, iterations=2)
    rows = changed(rows, range(120, 131), {"loss": math.nan, "grad_norm": math.inf})
    write_folder(tmp_path, [], **SPEC)
    monitor, seen = Monitor(tmp_path, make_spec(**SPEC)), set()
    for row in rows:
        step = row["step"]
        if step in (60, 121):
            monitor = Monitor(tmp_path, make_spec(**SPEC))
        if step in (90, 110):
            write_score(tmp_path, step - 10, 0.4)
        append_rows(tmp_path / "metrics.jsonl", [row])
        findings = monitor.add(step, 130, {name: row[name] for name in row if name != "step"})
        seen |= {finding.reason for finding in findings}
        if step % 10 == 2:
            assert findings == diagnose(load_history(tmp_path))
    assert seen == {"TooEarly", "NoCheckpoints", "RewardHacking", "Diverged"}


def test_monitor_forgets_the_steps_that_a_resume_takes_again(tmp_path):
    rows = noisy_rows(50, flat)
    monitor = Monitor(write_folder(tmp_path, changed(rows, range(45, 51), {"loss": None})), make_spec())
    assert monitor.findings()[0].reason == "Diverged"
    [finding] = monitor.add(41, 130, rows[40])
    assert "At step 41, with 41 logged rewards" in finding.message


def test_score_that_is_being_written_is_read_once_it_is_whole(tmp_path):
    monitor = Monitor(write_folder(tmp_path, noisy_rows()), make_spec())
    write_score(tmp_path, 200, 0.2)
    next(tmp_path.glob("benchmarks/*/*/summary.json")).write_text('{"sco')
    assert monitor.findings() == []
    write_score(tmp_path, 200, 0.2)
    assert [finding.reason for finding in monitor.findings()] == ["RewardHacking"]


def test_monitor_needs_no_folder(tmp_path):
    [finding] = Monitor(tmp_path / "absent", make_spec()).add(1, 10, {"loss": 0.0, "note": "text"})
    assert finding.reason == "TooEarly"
