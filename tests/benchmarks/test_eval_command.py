"""`grpo eval`, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.bench import grpo_eval, lcb_row, summary_of, sums
from grpo_api.errors import InputError
from grpo_cli.main import app
from rewards.harness import ADD, closed_port, fenced, read_rows
from support.runs import write_rows
from support.vllm import BIN, require_vllm

pytestmark = pytest.mark.xdist_group("benchmarks")

HELD_OUT = ["-b", "custom", "--path", "held-out.jsonl", "--reward", "format,pattern=[A-Za-z].*"]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "held-out.jsonl", sums(12))
    write_rows(tmp_path / "before.jsonl", [{"completion": "1"}] * 12)
    write_rows(tmp_path / "after.jsonl", [{"completion": "a"}] * 9 + [{"completion": "1"}] * 3)


def invoke(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)


def test_a_gain_over_a_baseline_is_shown_with_its_interval():
    invoke(*HELD_OUT, "--completions", "before.jsonl", "--output", "before")
    assert invoke(*HELD_OUT, "--completions", "after.jsonl", "--baseline", "before").stdout == (
        "custom: 0.750 ± 0.131 (12 problems, 12 completions)\n"
        "  gain +0.750 on 12 problems, 95% interval +0.323 to +0.963: better\n"
    )
    write_rows(Path("held-out.jsonl"), sums(24)[12:])
    with pytest.raises(InputError, match="shares no problem"):
        invoke(*HELD_OUT, "--completions", "after.jsonl", "--baseline", "before")


def test_a_model_takes_several_benchmarks_and_its_completions_can_be_graded_again(model):
    second = "{name: custom, alias: greedy, temperature: 0, samples: 1}"
    options = ["--samples", 2, "--max-completion-tokens", 8, "--output", "out", "--json"]
    sampled, greedy = map(json.loads, invoke(model, *HELD_OUT, "-b", second, *options).stdout.splitlines())
    assert (sampled["completions"], greedy["benchmark"], greedy["completions"]) == (24, "greedy", 12)
    assert json.loads(Path("out/custom/summary.json").read_text()) == sampled
    again = invoke(*HELD_OUT, "--completions", "out/custom/completions.jsonl", *options[2:])
    assert json.loads(again.stdout)["score"] == sampled["score"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m", "-b", "math500"], "no benchmark 'math500'.*math_500"),
        (["m", "-b", "lcb,relase=v6"], "relase: unknown; the fields are .*release"),
        (["m", "-b", "lcb,startDate=1/8/2024"], "startDate: .*write it as 2024-08-01"),
        (["m", "-b", "{name: lcb, startDate: 2024-08-02, endDate: 2024-08-01}"], "must not be before"),
        (["m", "-b", "aime24,topK=5", "--temperature", 0], "topK has no effect without a temperature"),
        (["m", "-b", "{name: lcb"], "not valid YAML"),
        (["m", "-b", "gpqa", "--limit", 0], "limit: .*greater than or equal to 1"),
        (["m", "-b", "gpqa", "--reward", "accuracy"], "belong to a custom benchmark"),
        (["m", "-b", "gpqa", "-b", "gpqa"], "two are called gpqa"),
        (["m", "-b", "custom", "--path", "held-out.jsonl"], "needs reward"),
        (["m", *HELD_OUT, "--dtype", "int4"], "--dtype: .*bfloat16"),
        (["m", *HELD_OUT, "--engine", "transformers", "--gpus", 1], "runs on the CPU"),
        (["./no/such/model", *HELD_OUT], "MODEL: ./no/such/model is neither a folder on this machine"),
        (HELD_OUT, "Name a model, or give --completions"),
        ([*HELD_OUT, "--completions", "none.jsonl"], r"--completions: there is no file .*none\.jsonl"),
        ([*HELD_OUT, "--completions", "after.jsonl", "--baseline", "."], "no custom/summary.json"),
        ([*HELD_OUT, "--completions", "after.jsonl", "--output", "after.jsonl"], "cannot be kept here"),
        ([*HELD_OUT, "--completions", "after.jsonl", "--prompt-column", "task"], "set --prompt-column"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*arguments)


@pytest.mark.slow
def test_the_command_starts_a_sandbox_and_its_status_tells_an_outage_from_bad_input(tmp_path):
    write_rows(tmp_path / "lcb.jsonl", [lcb_row("sum", [("1 2\n", "3\n")])])
    write_rows(tmp_path / "given.jsonl", [{"completion": fenced(ADD)}])
    command = ["-b", "lcb", "--path", "lcb.jsonl", "--json", "--completions"]
    assert summary_of(grpo_eval(tmp_path, *command, "given.jsonl"))["score"] == 1
    with closed_port() as url:
        for file, status in (("given.jsonl", 3), ("after.jsonl", 2)):
            ran = grpo_eval(tmp_path, *command, file, "--router", url)
            assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (status, "", 1), ran.stderr


def test_neither_the_command_line_nor_grading_a_file_loads_torch():
    code = "import sys, grpo_cli.main, grpo_trainer.benchmarks.job; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.vllm
@pytest.mark.acceptance
def test_real_vllm_decodes_as_transformers_does_and_is_never_sent_a_long_prompt(tmp_path, model):
    require_vllm()
    write_rows(
        tmp_path / "held-out.jsonl",
        [*sums(4), {"id": "full", "prompt": "x" * 2038}, {"id": "long", "prompt": "x" * 2043}],
    )
    greedy = ["-b", "custom,alias=greedy,temperature=0,samples=1"]
    options = [model, *HELD_OUT, *greedy, "--samples", 8, "--max-completion-tokens", 48, "--json", "--output"]
    ran = grpo_eval(tmp_path, *options, "vllm", "--engine", "vllm", python=BIN / "python")
    assert ran.returncode == 0, ran.stderr
    assert [json.loads(line)["counts"]["prompts_too_long"] for line in ran.stdout.splitlines()] == [1, 1]
    assert json.loads(Path("vllm/custom/settings.json").read_text())["generation"]["engine"] == "vllm"

    sampled = [
        line for line in read_rows(Path("vllm/custom/completions.jsonl")) if line["id"].startswith("sum")
    ]
    assert len({line["completion"] for line in sampled}) > 24
    assert {line["finish"] for line in sampled} == {"stop", "length"}
    assert all(line["tokens"] == 48 for line in sampled if line["finish"] == "length")

    def decoded(folder):
        return {
            line["id"]: line["completion_ids"] for line in read_rows(Path(folder, "greedy/completions.jsonl"))
        }

    invoke(*options, "transformers")
    assert decoded("vllm") == decoded("transformers")
