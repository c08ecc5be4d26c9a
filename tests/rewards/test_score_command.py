"""`grpo score`, as a user runs it."""

import json
import os
import select
import signal
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from grpo_api.errors import InputError, Outage
from grpo_api.rewards import Reward
from grpo_cli.entries import parse_reward
from grpo_cli.score import score
from rewards.harness import ADD, GRPO, SUMS, TOKEN, closed_port, fenced, run_score, tagged
from support.router import need_jail
from support.runs import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def scored(tmp_path, capsys):
    def run(rows, *rewards, **options):
        score(write_rows(tmp_path / "rows.jsonl", rows), list(rewards), as_json=True, **options)
        return [json.loads(line)["rewards"] for line in capsys.readouterr().out.splitlines()]

    return run


def test_rows_come_back_in_order_with_a_value_or_null_for_each_reward(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def brevity(completions, log_metric, **kwargs):\n"
        "    print('noise'); log_metric('calls', 1)\n"
        "    return [float(len(reply[0]['content']) < 9) for reply in completions]\n"
    )
    rows = [
        {"id": "b", "completion": tagged(fenced(ADD)), "solution": None, "verification_info": SUMS},
        {"id": 7, "completion": "It is 7.", "solution": 7, "verification_info": SUMS},
    ]
    ran = run_score(
        tmp_path, rows, "-r", "accuracy", "--reward", "binary_code", "-r", "mine:brevity", "--json"
    )
    assert ran.returncode == 0
    assert list(map(json.loads, ran.stdout.splitlines())) == [
        {"id": "b", "rewards": {"accuracy": None, "binary_code": 1, "brevity": 0}},
        {"id": 7, "rewards": {"accuracy": 1, "binary_code": 0, "brevity": 1}},
    ]
    assert "1 of 2 completions had no gold answer" in ran.stderr


def test_bad_input_exits_with_2_and_one_message(tmp_path):
    ran = run_score(tmp_path, [{"completion": "7", "answer": 7}], "--reward", "accuracy", "--json")
    assert (ran.returncode, ran.stdout) == (2, "")
    assert "rows.jsonl, line 1: reward accuracy needs the column 'solution'" in " ".join(ran.stderr.split())
    assert "Traceback" not in ran.stderr


def test_people_get_a_table_with_means(tmp_path, capsys):
    score(write_rows(tmp_path / "rows.jsonl", [{"completion": tagged("7")}, {"completion": "7"}]), ["format"])
    assert capsys.readouterr().out.split() == ["id", "format", "1", "1.000", "2", "0.000", "mean", "0.500"]


def test_chat_messages_and_an_opened_think_tag(scored):
    rows = [{"completion": [{"role": "assistant", "content": tagged("7").removeprefix("<think>\n")}]}]
    assert scored(rows, "format") == [{"format": 0}]
    assert scored(rows, "format", think_opened=True) == [{"format": 1}]


def test_rows_with_one_prompt_are_a_group_however_far_apart(scored):
    def row(problem, length):
        return {"problem": problem, "completion": "7".rjust(length), "solution": 7}

    values = scored([row("a", 1), *[row("b", 50)] * 600, row("a", 9)], "length")
    assert [values[index]["length"] for index in (0, 1, -1)] == [0.5, 0, -0.5]


def test_tokens_come_from_the_row_or_from_a_tokenizer(scored, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    rows = [{"completion": "a", "completion_ids": [5] * 4}, {"completion": "a b c"}]
    reward = "soft_overlong_punishment,maxTokens=4,rampTokens=2,alias=long"
    assert scored(rows, reward, tokenizer=str(tmp_path)) == [{"long": -1}, {"long": -0.5}]
    with pytest.raises(InputError, match=r"line 2: completion_ids .* --tokenizer"):
        scored(rows, reward)


def test_an_existing_router_is_used_and_its_outage_is_no_score(scored, router, monkeypatch):
    monkeypatch.setenv("GRPO_SANDBOX_TOKEN", TOKEN)
    rows = [{"completion": fenced(ADD), "verification_info": SUMS}]
    assert scored(rows, "code", router=router.url) == [{"code": 1}]
    with closed_port() as url, pytest.raises(Outage, match="no connection could be made"):
        scored(rows, "code", router=url)
    with pytest.raises(InputError, match="--router: nothing here runs code"):
        scored(rows, "format", router=router.url)


def test_the_router_ends_with_a_command_that_is_killed(tmp_path):
    need_jail()
    (tmp_path / "mine.py").write_text("def stall(**kwargs): print('started', flush=True); input()")
    rows = write_rows(tmp_path / "rows.jsonl", [{"completion": "", "verification_info": SUMS}])
    command = [*GRPO, "score", rows, "-r", "code", "-r", "mine:stall"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"started\n"
        (router,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        handle = os.pidfd_open(int(router))
        process.kill()
    ended = select.select([handle], [], [], 60)[0]
    if not ended:
        signal.pidfd_send_signal(handle, signal.SIGTERM)
    os.close(handle)
    assert ended


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (
            "cosine, maxCharacters=40,column=answer",
            {"name": "cosine", "max_characters": 40, "column": "answer"},
        ),
        (r"format,pattern=\d{1,3} = .+", {"name": "format", "pattern": r"\d{1,3} = .+"}),
        ("{name: code, floatTolerance: 1e-6}", {"name": "code", "float_tolerance": 1e-6}),
        ("pkg.mine:brevity", {"name": "custom", "function": "pkg.mine:brevity"}),
    ],
)
def test_ways_to_name_a_reward(text, fields):
    assert parse_reward(text) == Reward(**fields)


@pytest.mark.parametrize(
    ("rows", "reward", "message"),
    [
        ([], "format", "there are no rows"),
        ([{"response": "7"}], "format", "line 1: there is no `completion`, only 'response'"),
        ([{"completion": "7"}, {"completion": None}], "format", "line 2: `completion` is null"),
        ([{"completion": ["7", "8"]}], "format", "Give one text"),
        ([{"completion": "", "solution": 1}] * 600 + [{"completion": ""}], "accuracy", "line 601: reward"),
        ([], "acuracy", "there is no reward 'acuracy'.*accuracy, format"),
        ([], "accuracy,colum=a", "colum: unknown; accuracy takes column, timeoutSeconds"),
        ([], "accuracy,ngramSize=2", "ngramSize is a parameter of repetition_penalty only"),
        ([], "cosine,maxCharacters=long", "maxCharacters: .* integer"),
        ([], "{name: [", "not valid YAML"),
        ([], "soft_overlong_punishment", "Add ,maxTokens="),
    ],
)
def test_bad_input_is_named(scored, rows, reward, message):
    with pytest.raises(InputError, match=message):
        scored(rows, reward)
