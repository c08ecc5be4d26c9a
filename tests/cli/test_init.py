"""`grpo init` finds the columns, and its manifest trains."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from grpo_api.errors import InputError
from grpo_api.validation import parse_run
from grpo_cli.main import app
from support.hub_standin import Repo, running_hub
from support.local import grpo, status_of
from support.runs import EMPLOYERS, ROOT, SUMS, rows_file

ASKED, SHARED = "What is 3 + 4?", ROOT.parent / "shared/data"
USER, REPLY = {"role": "user", "content": ASKED}, {"role": "assistant", "content": "7"}
ESSAY = "Well, it depends.\nThere is much to say."
TESTS = ["assert add(1, 2) == 3"]


def init(dataset, *options, model="org/model"):
    arguments = ["init", "--model", model, "--dataset", dataset, *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_of(result):
    return parse_run(list(yaml.safe_load_all(result.stdout))[-1], "printed")


@pytest.mark.parametrize(
    ("row", "options", "told"),
    [
        ({"Question": ASKED, "ANSWER": 7}, "", "maths, prompt in 'Question', answer in 'ANSWER'"),
        (
            {"problem": ASKED, "solution": ESSAY, "answer": "7"},
            "",
            "maths, prompt in 'problem', answer in 'answer'",
        ),
        (
            {"question": ASKED, "answer": f"{ESSAY}\n#### 7"},
            "",
            "maths, prompt in 'question', answer in 'answer'",
        ),
        (
            {"prompt": [USER], "reward_model": {"ground_truth": "7"}},
            "--task tools",
            "tools, prompt in 'prompt', answer in 'reward_model.ground_truth'",
        ),
        (
            {"messages": [USER, REPLY], "query": ASKED, "gold": 7},
            "",
            "maths, prompt in 'query', answer in 'gold'",
        ),
        (
            {"Nr.": 1, "Frage": ASKED, "Lösung": "7"},
            "--task maths",
            "maths, prompt in 'Frage', answer in 'Lösung'",
        ),
        ({"a": ASKED, "b": 1, "c": 7}, "--answer-column c", "maths, prompt in 'a', answer in 'c'"),
        (
            {"text": ASKED, "test_list": TESTS, "solution": "x"},
            "",
            "code, prompt in 'text', tests in 'test_list'",
        ),
        ({"prompt": ASKED, "test": "yes", "answer": 7}, "", "maths, prompt in 'prompt', answer in 'answer'"),
        ({"prompt": ASKED, "nums": [3, 4], "target": 7}, "", "countdown, prompt in 'prompt'"),
        ({"messages": [USER, REPLY]}, "", "sft, examples in 'messages'"),
        ({"question": ASKED, "answer": ESSAY}, "", "sft, prompt in 'question', answer in 'answer'"),
        (
            {"question": ASKED, "answer": "Open tab 2 of the settings."},
            "",
            "sft, prompt in 'question', answer in 'answer'",
        ),
        (
            {"question": ASKED, "answer": "Paris"},
            "--task maths",
            "maths, prompt in 'question', answer in 'answer'",
        ),
        (
            {"prompt": ASKED, "chosen": "Seven."},
            "--answer-column chosen",
            "sft, prompt in 'prompt', answer in 'chosen'",
        ),
        ({"text": ESSAY}, "", "sft, examples in 'text'"),
        ({"prompt": ASKED}, "--task custom", "custom, prompt in 'prompt'"),
        ({"question": ASKED, "passages": ["a", "b"], "gold": [1], "answer": "7"}, "", "retriever"),
    ],
)
def test_the_task_and_its_columns_are_found(tmp_path, row, options, told):
    for gpus in (0, 1, 2, 8):
        result = init(rows_file(tmp_path, [row] * 3), "--gpus", gpus, *options.split())
        assert (result.stderr, run_of(result).spec.total_gpus) == (f"Task: {told}.\n", gpus)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": ESSAY, "label": 1}, "", "Say what it is for with --task"),
        ({"text": ESSAY, "target": 1}, "", "Say what it is for with --task"),
        (
            {"question": ASKED, "choices": ["7", "8"], "answer": 0},
            "",
            "split between 'question' and 'choices'",
        ),
        ({"question": ASKED, "Context": ESSAY, "answer": 7}, "", "split between"),
        ({"prompt": ASKED}, "--task code", "needs, which is tests. Its columns are 'prompt'"),
        ({"a": ASKED, "b": 1, "c": 7}, "--task maths", "could be 'b' or 'c'.* --answer-column"),
        ({"a": ASKED, "b": ESSAY, "answer": 7}, "", "could be 'a' or 'b'.* --prompt-column"),
        ({"messages": [USER, REPLY], "answer": 7}, "--task maths", "no column holds prompts"),
        ({"nums": [3, 4], "target": 7}, "", "no column holds prompts"),
        ({"instruction": "Add these.", "input": "3 and 4", "output": ESSAY}, "", "split between"),
        ({"prompt": ASKED, "answer": 7}, "--answer-column answr", "no column 'answr'"),
        ({"prompt": ASKED, "answer": 7}, "--held-out absent.csv", "--held-out: there is no file"),
        ({"prompt": ASKED, "answer": 7}, "--split test", "are for the Hub"),
        ({"prompt": ASKED, "answer": 7}, "--name My_Run", "try my-run"),
    ],
)
def test_what_is_unclear_is_refused_with_the_cause(tmp_path, row, options, message):
    with pytest.raises(InputError, match=message):
        init(rows_file(tmp_path, [row]), *options.split())


def test_held_out_rows_are_others_with_the_same_columns(tmp_path):
    file, other = (
        rows_file(tmp_path, [{"prompt": ASKED, "answer": 7}]),
        rows_file(tmp_path, [{"prompt": ASKED}], "b.jsonl"),
    )
    for held_out, message in ((file, "is the training file"), (other, "has no column 'answer'")):
        with pytest.raises(InputError, match=message):
            init(file, "--held-out", held_out)


def test_a_retriever_picks_as_many_passages_as_are_gold(tmp_path):
    rows = [{"question": ASKED, "passages": list("abcd"), "gold": gold} for gold in ([1], [0, 2, 3])]
    assert run_of(init(rows_file(tmp_path, rows))).spec.retrieval.picks == 3


def test_a_spreadsheets_file_gives_the_manifest_of_a_clean_one(tmp_path):
    (file := tmp_path / "2024 Sums.CSV").write_text(f"question,answer\n{ASKED},7\n")
    clean = init(file)
    file.write_text(f"Sums; week 1\r\n\r\nquestion;answer\r\n;\r\n{ASKED};7\r\n", encoding="utf-16")
    assert (init(file).stdout, run_of(clean).metadata.name) == (clean.stdout, "sums")


def test_a_columns_name_stays_text_in_the_manifest_and_in_the_reward(tmp_path):
    name = "x']) # {0}\nsuspend: true"
    result = init(
        rows_file(tmp_path, [{"prompt": ASKED, name: 7}]), "--task", "custom", "--answer-column", name
    )
    module = {}
    exec(next(yaml.safe_load_all(result.stdout))["data"]["my_reward.py"], module)
    assert module["reward"](["It is 7.", "8"], **{name: [7, 7]}) == [1, 0]
    assert not run_of(result).spec.suspend


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data sets")
@pytest.mark.parametrize(
    ("file", "told"),
    [
        ("math/math500.jsonl", "maths, prompt in 'problem', answer in 'answer'"),
        ("math/gsm8k-test.jsonl", "maths, prompt in 'question', answer in 'answer'"),
        ("hotpotqa/dev_50.jsonl", "retriever"),
    ],
)
def test_public_data_sets(file, told):
    assert init(SHARED / file).stderr == f"Task: {told}.\n"


@pytest.mark.slow
def test_a_data_set_on_the_hub_with_a_held_out_split(tmp_path):
    with running_hub() as hub:
        files = dict.fromkeys(("train.jsonl", "test.jsonl"), SUMS.read_bytes())
        hub.repos["org/sums"] = Repo(private=False, files=files)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        found, absent = (
            grpo(
                "init",
                "--model",
                "org/model",
                "--dataset",
                name,
                "--task",
                "tools",
                "--held-out",
                "test",
                env=env,
            )
            for name in ("org/sums", "org/absent")
        )
    assert found.returncode == 0, found.stderr
    spec = run_of(found).spec
    assert (spec.dataset.name, spec.rewards[0].column, spec.benchmarks[0].split) == (
        "org/sums",
        "solution",
        "test",
    )
    assert (absent.returncode, "org/absent is no file here" in absent.stderr) == (2, True), absent.stderr


@pytest.mark.parametrize(
    "task",
    [
        pytest.param("custom", marks=pytest.mark.slow),
        *(pytest.param(each, marks=pytest.mark.acceptance) for each in ("maths", "code", "sft", "retriever")),
    ],
)
def test_the_manifest_passes_preflight_trains_and_is_scored(tmp_path, tiny_model, tiny_encoder, task):
    rows = [{"Question": f"What is {n} + 4?", "Answer": n + 4, "Tests": TESTS} for n in range(8)]
    if task == "retriever":
        rows = list(map(json.loads, EMPLOYERS.read_text().splitlines()[:8]))
    held_out = [] if task == "sft" else ["--held-out", rows_file(tmp_path, rows[6:], "test.jsonl")]
    model = tiny_encoder if task == "retriever" else tiny_model
    printed = init(rows_file(tmp_path, rows[:6]), "--task", task, *held_out, model=model).stdout
    (file := tmp_path / "run.yaml").write_text(printed.replace("Tokens: 256", "Tokens: 8"))
    done = grpo("run", file, "--dir", tmp_path / "run", "--set", "training.maxSteps=1", timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    last = status_of(tmp_path / "run")["checkpoints"][-1]
    assert (last["step"], [each["problems"] for each in last["benchmarks"]]) == (1, [2] if held_out else [])
