import json
import math
import re
from html.parser import HTMLParser

import pytest

from grpo_api.errors import InputError
from grpo_cli.report.axes import value_axis
from grpo_cli.report.command import report
from grpo_cli.report.page import page
from grpo_cli.report.runs import read_runs
from health.histories import (
    append_rows,
    changed,
    noisy_rows,
    real_log,
    timed_rows,
    write_folder,
    write_score,
    write_state,
)
from support.local import grpo

MARKUP = '</pre></title>"><script>alert(1)</script><img src=x onerror=alert(1)>&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += f"{data}|"


def page_of(*paths):
    return Page(page(read_runs(paths)))


def full_folder(folder, text="plain"):
    times = {"time/generating": 6, "time/updating": 2, f"rewards/{text}/mean": 1}
    rows = [row | times | {"timestamp": 10 * row["step"]} for row in noisy_rows(60)]
    write_folder(folder, changed(rows, range(55, 61), {"loss": math.nan}), model={"name": text})
    write_score(folder, 0, 0.4)
    write_score(folder, 30, 0.5)
    cause = {"attempt": 1, "reason": "Crashed", "message": text, "time": "1970-01-01T00:05:00Z"}
    starts = [
        {"attempt": 1, "time": "1970-01-01T00:00:00Z", "resumedStep": 0, "previous": None},
        {"attempt": 2, "time": "1970-01-01T00:05:10Z", "resumedStep": 30, "previous": cause},
    ]
    append_rows(folder / "attempts.jsonl", starts)
    sample = {"step": 5, "prompt": [{"role": "user", "content": text}], "completion": f"{text}\x1b\ud800"}
    append_rows(folder / "samples.jsonl", [sample | {"rewards": {text: 0.25, "unknown": None}}])
    return folder


def test_command_writes_every_section(tmp_path):
    done = grpo("report", full_folder(tmp_path / "run"), "--output", tmp_path / "new/page.html")
    assert done.returncode == 0, done.stderr
    text = Page((tmp_path / "new/page.html").read_text()).text
    for expected in (
        "No update has been sound since step 55",
        "Reward: accuracy",
        "0.500 ± 0.020|+0.100 (+0.061 to +0.139)",
        "generating|6 min 0 s|75.0%|6 s",
        "kept steps|8 min 0 s|80.0%",
        "redone steps|2 min 0 s|20.0%",
        "Crashed|: plain|2|1970-01-01 00:05:10|30",
        "plain| 0.25",
    ):
        assert expected in text


def test_text_stays_text_and_the_page_fetches_nothing(tmp_path):
    shown = page_of(
        full_folder(tmp_path / "run", MARKUP), write_state(tmp_path / "<img>.json", noisy_rows(5))
    )
    assert shown.text.count(MARKUP) == 6
    assert not {"script", "img", "link", "iframe"} & set(shown.tags)
    assert not [name for name, _ in shown.attributes if name == "src" or name.startswith("on")]
    assert all(value.startswith("#") for name, value in shown.attributes if name == "href")
    assert not re.search(r"url\(|@import|\x1b", shown.text)


def test_any_file_may_be_torn_or_missing(tmp_path):
    files = [file for file in full_folder(tmp_path).rglob("*") if file.is_file()]
    for file in files:
        file.write_text(file.read_text()[:-9])
    assert "Reward" in page_of(tmp_path).text
    for file in files:
        file.unlink()
    (tmp_path / "run.json").write_text(json.dumps({"status": {"phase": "Pending"}}))
    assert "Not recorded: curves, scores, time, attempts, completions" in page_of(tmp_path).text


def test_runs_share_charts_and_are_told_apart(tmp_path):
    folders = [write_folder(tmp_path / name, noisy_rows(30)) for name in "ab"]
    one, both = page_of(folders[0]), page_of(*folders)
    assert both.tags.count("svg") == one.tags.count("svg")
    assert both.tags.count("polyline") == 2 * one.tags.count("polyline")
    assert all(str(folder) in both.text for folder in folders)


def test_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    rows = [{"step": step, "loss": 900 if step == 7777 else step % 7} for step in range(1, 20_001)]
    html = page(read_runs([write_folder(tmp_path, rows)]))
    assert len(html) < 30_000
    assert ">1,000<" in html


def test_completions_come_from_parquet_where_there_are_no_samples(tmp_path):
    import pyarrow.parquet

    write_state(tmp_path / "checkpoint-9/trainer_state.json", noisy_rows(9))
    (tmp_path / "completions").mkdir()
    row = {"step": 8, "prompt": "Why?", "completion": f"{'x' * 9000}So.", "right": 1.0, "advantage": 0.5}
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row]), tmp_path / "completions/completions_00008.parquet"
    )
    (tmp_path / "completions/completions_00009.parquet").write_bytes(b"PAR1")
    text = page_of(tmp_path).text
    assert all(part in text for part in ("Step 8", "Why?", "3,003 characters left out", "right| 1|", "xSo."))


def test_page_shows_who_waits_and_the_gpu_hours_of_a_status_saved_beside_the_log(tmp_path):
    rows = timed_rows(21, trainer=0.6, late=0.4, staleness=2) + timed_rows(
        20, trainer=0, staleness=1, first=22
    )
    write_folder(tmp_path, rows, workers={"gpus": 1}, rollout={"overlap": True})
    text = page_of(tmp_path).text
    for expected in (
        "All batches|30%|20%|50%|2|0.8",
        "The last 20|0%|50%|1|0.5",
        "samplers wait",
        "> run.json",
    ):
        assert expected in text
    usage = {"hours": 1234.56, "gpus": 2, "countTime": "2026-01-01T12:00:00Z"}
    (tmp_path / "run.json").write_text(json.dumps({"kind": "GRPORun", "status": {"gpuUsage": usage}}))
    text = page_of(tmp_path).text
    assert ("1,234.6 GPU hours" in text, "> run.json" in text) == (True, False)


def test_page_of_a_trainer_that_samples_by_itself_shows_no_waits(tmp_path):
    assert not re.search("waits|GPU hours", page_of(write_folder(tmp_path, timed_rows())).text)


def test_real_logs_make_a_page():
    assert "NoCheckpoints" in page_of(*map(real_log, ("healthy", "weak-signal", "too-early"))).text


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (-3, -3), (1, 1 + 1e-12), (0, 5e-324), (-1e100, 1e100), (0.99, 1), (1e-6, 1e-6)]
)
def test_axis_holds_its_values_under_distinct_labels(low, high):
    axis = value_axis(low, high)
    assert axis.low <= low <= high <= axis.high
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8


def test_output_that_cannot_or_must_not_be_written_is_bad_input(tmp_path):
    state = write_state(tmp_path / "s.json", noisy_rows(5))
    with pytest.raises(InputError, match="cannot be written"):
        report([state], tmp_path)
    with pytest.raises(InputError, match="is an HTML page"):
        report([state], state)
