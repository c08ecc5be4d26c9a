"""The commands that need no training, called in this process."""

import json
import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from grpo_api.errors import InputError
from grpo_cli.main import app
from grpo_operator.local.folders import save_run
from health.histories import append_rows
from support.runs import make_run, write_rows

COMMANDS = get_command(app).commands
GRADE = ["eval", "-b", "custom", "--path", "rows.jsonl", "--reward", "format", "--completions", "rows.jsonl"]
GENERATE = [*GRADE[:-2], "--engine", "transformers"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def save(folder, phase="Running", **attempt):
    status = {"phase": phase, "attempt": {"number": 1, "kind": "Job", "name": "demo-1", **attempt}}
    save_run(folder, make_run().to_json() | {"status": status})


def test_help_describes_every_command_and_option_in_full():
    assert "...\n" not in invoke("--help").stdout.partition("Commands:")[2]
    assert all(option.help for command in COMMANDS.values() for option in command.params)


def test_option_has_the_same_short_name_in_every_command():
    names = {tuple(sorted(option.opts)) for command in COMMANDS.values() for option in command.params}
    longs = [spellings[0] for spellings in names if spellings[0].startswith("--")]
    assert sorted(longs) == sorted(set(longs))


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_json_is_one_object_a_line(tmp_path, command):
    save(tmp_path)
    assert [type(json.loads(line)) for line in invoke(command, ".", "--json").stdout.splitlines()] == [dict]


def test_following_a_log_outlasts_a_heartbeat(tmp_path, monkeypatch):
    (log := tmp_path / "logs/attempt-1/pod-0/pytorch.log").parent.mkdir(parents=True)
    log.write_text("first\n")
    save(tmp_path)
    changes = [{"heartbeatTime": "2026-01-01T00:00:00Z"}, {"phase": "Succeeded"}]

    def go_on(_seconds):
        log.write_text(f"{log.read_text()}more\n")
        save(tmp_path, **changes.pop(0))

    monkeypatch.setattr("time.sleep", go_on)
    assert invoke("logs", ".", "--follow").stdout == "first\nmore\nmore\n"


def test_curve_of_the_status_leaves_out_steps_that_were_trained_again(tmp_path):
    status = {"phase": "Running", "progress": {"step": 2, "activity": "updating"}}
    save_run(tmp_path, make_run().to_json() | {"status": status})
    rows = [(1, 0.25), (2, 9), (3, 9), (2, 0.75)]
    append_rows(tmp_path / "metrics.jsonl", [{"step": step, "reward": reward} for step, reward in rows])
    assert "0.25 ▁█ 0.75" in invoke("status", ".").stdout


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ([*GRADE, "org/model"], "MODEL"),
        ([*GRADE, "--revision", "v1"], "--revision"),
        ([*GRADE, "--engine", "vllm"], "--engine"),
        ([*GRADE, "--gpus", 0], "--gpus"),
        ([*GRADE, "--trust-remote-code"], "--trust-remote-code"),
        ([*GRADE, "--router", "http://127.0.0.1:9"], "--router"),
        ([*GENERATE, ".", "--revision", "v1"], "--revision"),
        ([*GENERATE, ".", "--dtype", "float16"], "--dtype"),
        (["logs", ".", "--container", "sandbox", "--pod", 1], "--pod"),
    ],
)
def test_option_that_would_have_no_effect_is_refused(tmp_path, arguments, name):
    save(tmp_path)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/router.log").touch()
    with pytest.raises(InputError, match=f"^{re.escape(name)}: "):
        invoke(*arguments)
