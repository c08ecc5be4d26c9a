"""A judge wherever rewards are: pods, preflight, benchmarks, commands and whole runs."""

import json

import pytest

from api.mixture_cases import mixing
from benchmarks import bench
from grpo_api.errors import Outage
from grpo_api.redaction import redacted
from grpo_api.reports import PublishOrder
from grpo_api.service_keys import read_keys
from grpo_api.status import Status
from grpo_operator.resources import jobs, preflight, trainer
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.publishing.card import model_card
from preflight.checking import SUMS, check, said, troubles
from rewards.harness import closed_port
from support.judge_standin import KEY, MINE, fair, judge_at, label_of, quoted, running_judge, says, tricked
from support.local import grpo, metrics_of, status_of, train, write_manifest
from support.runs import make_run, rows_file, tiny_manifest

SETTINGS = Settings.from_environment({})
URL = "http://judge.inside.example/v1"


def secret(name, key):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "stringData": {"JUDGE_API_KEY": key},
    }


def judged_run():
    def source(name, secret_name):
        rewards = [judge_at(URL, secretName=secret_name)]
        return {"name": name, "dataset": {"path": "a.jsonl"}, "rewards": rewards}

    benchmarks = [
        {"name": "custom", "path": "b.jsonl", "reward": judge_at(URL, secretName="strong")},
        {"name": "workflow", "path": "b.jsonl", "source": "two"},
        {"name": "aime24"},
    ]
    sources = source("one", "cheap"), source("two", "other") | {"workflow": {"name": "single_turn"}}
    return make_run(**mixing(*sources, benchmarks=benchmarks, hub={"repo": "a/b"}))


def test_each_pod_gets_the_keys_of_its_own_judges_and_finds_each_again():
    run = judged_run()

    def keys_in(template):
        (container,) = template["spec"]["containers"]
        sources = {each["name"]: each.get("valueFrom", {}).get("secretKeyRef") for each in container["env"]}
        env = {name: f"{ref['key']} of {ref['name']}" for name, ref in sources.items() if ref}
        found = {ref.secret: key for ref, key in read_keys(run.spec.service_keys, env).items()}
        assert list(found.values()) == [f"JUDGE_API_KEY of {name}" for name in found] == list(env.values())
        return list(found)

    tasks = [Task("bench", 0, index) for index in range(3)]
    built = [
        *(preflight.job_objects(run, part, "job", SETTINGS, ()) for part in ("hub", "check")),
        *(jobs.objects(run, Status(), task, "job", SETTINGS, is_on_one_node=False) for task in tasks),
    ]
    found = [keys_in(objects[-1]["spec"]["template"]) for objects in built]
    assert found == [[], ["cheap", "other", "strong"], ["strong"], ["other"], []]
    assert keys_in(trainer.pod_template(run, 1, SETTINGS, (), {})) == ["cheap", "other"]


def test_keys_of_all_judges_are_redacted(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "first-of-them")
    monkeypatch.setenv("JUDGE_API_KEY_2", "second-of-them")
    assert redacted("first-of-them, second-of-them") == "***, ***"


def test_card_has_the_rubric_but_no_address_and_no_secret():
    card = model_card(judged_run(), PublishOrder(step=1, repo="a/b", revision="main"), {})
    assert [text in card for text in ("10 if it is right.", "inside.example", "cheap")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("respond", "key", "fields", "expected"),
    [
        (fair, KEY, {}, None),
        (fair, KEY, {"column": None}, None),
        (fair, None, {}, ("Warning", "NotChecked")),
        (fair, "stale", {}, ("Error", "RewardFailed")),
        (fair, KEY, {"model": "typo"}, ("Error", "RewardFailed")),
        (lambda _: (503, ""), KEY, {}, ("Error", "Outage")),
        (lambda _: says("Fine work."), KEY, {}, ("Error", "RewardFailed")),
        (lambda request: says(f"{label_of(request)}: 5"), KEY, {}, ("Warning", "RewardIndifferent")),
    ],
)
def test_preflight_asks_the_judge(respond, key, fields, expected, tmp_path, tiny_model):
    with running_judge(respond, key=KEY) as endpoint:
        reward = judge_at(endpoint.url, secretName="mine", column="solution") | fields
        here = Surroundings(service_keys={MINE: key} if key else {})
        checks = check(tmp_path, tiny_model, here=here, rewards=[reward])
    assert [each[1:] for each in troubles(checks) if each[0] == "rewards"] == ([expected] if expected else [])
    assert len(endpoint.requests) in (range(1, 11) if key else [0])


def test_preflight_counts_empty_references_and_asks_a_benchmarks_judge(tmp_path, tiny_model):
    held_out = rows_file(tmp_path, [{"prompt": "Why?"}], "held-out.jsonl")
    with running_judge() as endpoint, closed_port() as away:
        benchmarks = [
            {"name": "custom", "alias": alias, "path": held_out, "reward": judge_at(url, model="typo")}
            for alias, url in (("refused", endpoint.url), ("away", away))
        ]
        rows, rewards = (
            [*SUMS, {"prompt": "Hm?", "solution": ""}],
            [judge_at(endpoint.url, column="solution")],
        )
        checks = check(tmp_path, tiny_model, rows, rewards=rewards, benchmarks=benchmarks)
    assert [each for each in troubles(checks) if each[0] in ("answers", "rewards", "benchmarks")] == [
        ("benchmarks", "Error", "RewardFailed"),
        ("answers", "Warning", "UnreadableGold"),
        ("benchmarks", "Warning", "NotChecked"),
    ]
    assert "benchmark refused: reward judge: the judge at" in said(checks, "benchmarks")
    assert "I do not know." in said(checks, "rewards")


def test_benchmark_counts_a_trick_as_wrong_and_has_no_score_in_an_outage(tmp_path):
    answers = [{"id": at, "completion": text} for at, text in enumerate(["Paris", "Rome", "Paris TRICK"])]
    fields = {
        "path": rows_file(tmp_path, [{"id": at, "prompt": f"Question {at}"} for at in range(3)]),
        "completionsPath": rows_file(tmp_path, answers, "completions.jsonl"),
    }
    graders = Graders(retry_seconds=0.002, service_keys={MINE: KEY})
    with running_judge(tricked(lambda _: says("No.")), key=KEY) as endpoint:
        fields["reward"] = judge_at(endpoint.url, secretName="mine")
        _, summary = bench.run(tmp_path / "up", "custom", graders=graders, **fields)
        assert (summary.score, summary.errored_answers) == (pytest.approx(0.4), 1)
        endpoint.is_down = True
        with pytest.raises(Outage, match="No score, as the judge"):
            bench.run(tmp_path / "down", "custom", graders=graders, **fields)


@pytest.mark.slow
def test_grpo_score_takes_the_key_from_the_shell_for_one_endpoint_only(tmp_path):
    rows = rows_file(tmp_path, [{"prompt": "Where?", "completion": text} for text in ("Paris", "TRICK")])
    with running_judge(tricked(lambda _: says("No.")), key=KEY) as endpoint, running_judge() as other:

        def score(*rewards):
            options = [f"--reward={json.dumps(reward)}" for reward in rewards]
            return grpo("score", rows, "--json", *options, env={"JUDGE_API_KEY": KEY})

        done = score(judge_at(endpoint.url))
        assert [json.loads(line)["rewards"]["judge"] for line in done.stdout.splitlines()] == [1, None]
        assert "1 of 2 completions got no clear score" in done.stderr
        assert "The judge read 200 tokens and wrote 14." in done.stderr
        assert score(judge_at(endpoint.url, secretName="a"), judge_at(other.url, alias="b")).returncode == 0
        assert {each["authorization"] for each in other.requests} == {None}
        refused = score(judge_at(endpoint.url), judge_at(other.url, alias="b"))
        assert (refused.returncode, "It got no key" in refused.stderr) == (2, True)
        endpoint.is_down = True
        assert score(judge_at(endpoint.url)).returncode == 3


def by_length(request):
    return says(f"{label_of(request)}: {len(quoted(request, 'REPLY')) % 11}")


@pytest.mark.acceptance
def test_run_trains_and_benchmarks_with_judges_and_stores_no_key(tmp_path, tiny_model):
    """One key is in the file's Secret, and one in the shell."""
    other_key = "key-of-the-benchmark"
    with running_judge(by_length, key=KEY) as endpoint, running_judge(by_length, key=other_key) as other:
        data = {"path": rows_file(tmp_path, SUMS), "maxPromptTokens": 64}
        source = {"dataset": data, "rewards": [judge_at(endpoint.url, secretName="mine")]}
        benchmark = {
            "name": "custom",
            "path": rows_file(tmp_path, [{"prompt": "Why?"}, {"prompt": "How?"}], "held-out.jsonl"),
            "reward": judge_at(other.url, secretName="other"),
        }
        document = tiny_manifest(
            tiny_model,
            **mixing(
                source | {"name": "answers"}, source | {"name": "flow", "workflow": {"name": "single_turn"}}
            ),
            training={"maxSteps": 2},
            preflight={"enabled": True},
            benchmarks=[benchmark],
        )
        run = train(tmp_path, document, secret("mine", KEY), env={"JUDGE_API_KEY_2": other_key})
        stale = grpo("preflight", write_manifest(tmp_path / "stale", document, secret("mine", "a-stale-key")))
    assert (stale.returncode, "status 401" in stale.stdout, "NotChecked" in stale.stdout) == (1, True, True)
    for row in metrics_of(run):
        assert row["grading/judge_prompt_tokens"] > row["sources/flow/grading/judge_prompt_tokens"] > 0
        assert 0 < row["reward"] < 1
    assert status_of(run)["checkpoints"][-1]["benchmarks"][0]["score"] is not None
    stored = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert [key for key in (KEY, other_key) if key.encode() in stored] == []
