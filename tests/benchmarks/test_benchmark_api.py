"""What a manifest may say about a benchmark, and what it gets when it says nothing."""

import pytest
from pydantic import ValidationError

from benchmarks.bench import benchmark, make_run
from benchmarks.benchmark_cases import CASES
from grpo_api.benchmarks import Benchmark, Score, results_path
from grpo_trainer.benchmarks.protocols import with_defaults

CUSTOM = {"name": "custom", "path": "held-out.jsonl", "reward": {"name": "accuracy"}}


@pytest.mark.parametrize(("fields", "refusal"), CASES)
def test_rules(fields, refusal):
    messages = [problem.message for problem in Benchmark.model_validate(fields).problems()]
    assert [refusal in message for message in messages] == ([True] if refusal else [])


def test_the_cases_break_every_rule_of_the_api_server():
    refusals = [refusal for _, refusal in CASES if refusal]
    assert [rule for rule in Benchmark.rules if not any(text in rule.message for text in refusals)] == []


@pytest.mark.parametrize(
    "fields", [{"alias": "../up"}, {"alias": "Upper"}, {"release": "6"}, {"startDate": "2024-02-30"}]
)
def test_values_that_cannot_work_are_refused(fields):
    with pytest.raises(ValidationError):
        Benchmark.model_validate({"name": "lcb", **fields})


def test_labels_must_differ():
    assert make_run("m", {"name": "lcb"}, {"name": "lcb", "alias": "new"}).spec.problems() == []
    [problem] = make_run("m", {"name": "lcb"}, {"name": "gpqa", "alias": "lcb"}).spec.problems()
    assert problem.field == "benchmarks"


def test_only_benchmarks_of_programs_need_the_sandbox():
    entries = [{"name": "lcb_v4"}, {**CUSTOM, "reward": {"name": "code"}}, {"name": "gpqa"}, CUSTOM]
    assert [Benchmark.model_validate(entry).runs_code for entry in entries] == [True, True, False, False]


def test_a_score_is_finite_and_has_a_place():
    assert Score(score=0.5, stderr=0.1, problem_count=3).to_json() == {
        "score": 0.5,
        "stderr": 0.1,
        "problems": 3,
    }
    assert results_path("lcb", 20) == "benchmarks/lcb/step-000000020"
    with pytest.raises(ValidationError):
        Score(score=float("nan"), stderr=0, problem_count=1)


def test_named_benchmarks_follow_open_r1_and_a_custom_one_follows_the_run():
    spec = make_run(
        "m",
        {"name": "aime24"},
        CUSTOM,
        {"name": "gpqa", "systemPrompt": "", "temperature": 0},
        dataset={"path": "train.jsonl", "promptColumn": "task", "systemPrompt": "Think."},
        rollout={"maxCompletionTokens": 77},
    ).spec
    model = spec.model.model_copy(update={"chat_template_args": {"enable_thinking": False}})
    spec = spec.model_copy(update={"model": model})
    aime, custom, greedy = (with_defaults(each, spec) for each in spec.benchmarks)
    assert (aime.samples, aime.temperature, aime.top_p, aime.max_completion_tokens) == (64, 0.6, 0.95, 32768)
    assert (aime.system_prompt, aime.chat_template_args) == ("Think.", {"enable_thinking": False})
    assert (custom.prompt_column, custom.system_prompt, custom.max_completion_tokens) == (
        "task",
        "Think.",
        77,
    )
    assert custom.chat_template_args == {"enable_thinking": False}
    assert (greedy.system_prompt, greedy.samples) == ("", 1)
    assert [benchmark(name).samples for name in ("math_500", "gpqa", "lcb", "lcb_v4")] == [4, 8, 16, 16]
