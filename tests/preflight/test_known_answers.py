"""Gold answers, and answers of known worth through the rewards and the real sandbox."""

import pytest

from grpo_trainer.preflight.__main__ import outcome
from grpo_trainer.preflight.surroundings import Surroundings
from preflight.checking import ACCURACY, SUMS, said, troubles
from rewards.harness import closed_port
from support.router import TOKEN, needs_compiler, running_router

pytestmark = pytest.mark.slow

TESTS = [{"input": "1 2\n", "output": "3\n"}, {"input": "é\n", "output": '```\n</answer> "?\\\n'}]
CALLS = [{"type": "function_call", "fn_name": "add", "input": [1, {"a": None}], "output": [3, "x"]}]
OWN = """
def good(completions, solution, trainer_state, completion_ids, **_):
    return [len(ids) / trainer_state.max_steps for ids in completion_ids]
def picky(completions, **_):
    return [float(each[0]["content"]) for each in completions]
def broken(completions, **kwargs):
    return kwargs["answer"]
def silent(completions, **_):
    return [None] * len(completions)
def remote(**_):
    raise ConnectionRefusedError("the judge is down")
def constant(completions, **_):
    return [0.5] * len(completions)
def by_row(solution, **_):
    return list(map(float, solution))
def tagged(completions, solution, **_):
    return [float(f"<answer>{gold}</answer>" in text) for text, gold in zip(completions, solution)]
def for_verl(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str.endswith(f"#### {ground_truth}"))
def on_gpu(**_):
    raise AssertionError("Torch not compiled with CUDA enabled")
"""


@pytest.fixture(scope="module")
def sandbox():
    with running_router() as router:
        yield Surroundings(sandbox_url=router.url, sandbox_token=TOKEN)


def problems(**columns):
    return [{"prompt": "Solve it.", **columns}] * 4


def test_each_reward_for_text_tells_right_from_wrong(check):
    names = ["format", "tag_count", "reasoning_steps", "code_format", "repetition_penalty"]
    names += ["soft_overlong_punishment", "cosine"]
    checks = check(rewards=[{"name": name} for name in names], dataset={"systemPrompt": "<think> <answer>"})
    assert troubles(checks) == []
    assert said(checks, "rewards").count("gives a right answer") == len(names)


def test_reward_that_cannot_help_is_named(check):
    rewards = [
        {"name": "soft_overlong_punishment", "maxTokens": 900},
        {"name": "repetition_penalty", "weight": -1},
    ]
    assert [reason for *_, reason in troubles(check(rewards=rewards))] == [
        "RewardIndifferent",
        "RewardInverted",
    ]
    assert troubles(check(rewards=[{"name": "reasoning_steps", "weight": 0}])) == [
        ("rewards", "Error", "NoReward")
    ]


@pytest.mark.parametrize(
    ("golds", "level", "reason", "words"),
    [
        (
            ["So it is $\\boxed{\\frac12}$.", 7, ["3"], "proof"] * 200,
            "Warning",
            "UnreadableGold",
            "600 of 800",
        ),
        (["7"] * 2345 + [None] + ["7"] * 2000, "Warning", "UnreadableGold", "line 2346: column 'solution'"),
        (["proof"] * 4, "Error", "UnreadableGold", "0 of 4"),
        (["1", "2", {"answer": 3}], "Warning", "UnreadableGold", "line 3"),
    ],
)
def test_gold_answers_that_cannot_be_read(check, golds, level, reason, words):
    checks = check([{"prompt": "?", "solution": gold} for gold in golds], rewards=ACCURACY)
    assert troubles(checks) == [("answers", level, reason)]
    assert words in said(checks, "answers")


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("binary_code", {"verification_info": {"test_cases": TESTS}}),
        ("code", {"verification_info": {"test_cases": CALLS}}),
        pytest.param("cf_code", {"official_tests": TESTS}, marks=[needs_compiler, pytest.mark.acceptance]),
    ],
)
def test_program_that_knows_the_outputs_passes_in_the_sandbox(check, sandbox, name, columns):
    checks = check(problems(**columns), here=sandbox, rewards=[{"name": name}])
    assert troubles(checks) == []
    assert f"{name} gives a right answer 1" in said(checks, "rewards")
    assert "a wrong one 0" in said(checks, "rewards")


@pytest.mark.parametrize(("tests", "reason"), [({"test_cases": []}, "NoTests"), ("not JSON", "NoTests")])
def test_rows_without_usable_tests_are_an_error(check, tests, reason):
    checks = check(problems(verification_info=tests), rewards=[{"name": "code"}])
    assert troubles(checks) == [("answers", "Error", reason)]


@pytest.mark.parametrize(
    ("reward", "good", "bad", "reason"),
    [
        (
            "code",
            {"verification_info": ["assert f() == 1"]},
            {"verification_info": ["assert f( =="]},
            "NoTests",
        ),
        ("cf_code", {"official_tests": TESTS}, {"official_tests": "none"}, "NoTests"),
        ("countdown", {"nums": [1, 2], "target": 3}, {"nums": [1, 2], "target": None}, "UnreadableGold"),
    ],
)
def test_one_bad_row_among_many_is_found(check, reward, good, bad, reason):
    rows = [{"prompt": "<answer>?", **cells} for cells in [good] * 700 + [bad] + [good] * 99]
    checks = check([{"prompt": "", **bad}, *rows], rewards=[{"name": reward}])
    assert troubles(checks) == [("answers", "Warning", reason)]
    assert "799 of 800" in said(checks, "answers")
    assert "line 702" in said(checks, "answers")


@pytest.mark.parametrize(
    ("setup", "found"), [("import math", []), ("import no_such_module", ["RewardFailed"])]
)
def test_assertions_are_tried_in_the_sandbox(check, sandbox, setup, found):
    rows = problems(verification_info=[setup, "assert add(1, 2) == 3"])
    checks = check(rows, here=sandbox, rewards=[{"name": "code"}])
    assert [reason for *_, reason in troubles(checks)] == found
    assert ("no_such_module" in said(checks, "rewards")) == bool(found)


def test_absent_sandbox_is_retried_and_a_refused_token_is_not(check, sandbox):
    rows, rewards = problems(verification_info=TESTS), [{"name": "code"}]
    with closed_port() as url:
        assert outcome(check(rows, Surroundings(sandbox_url=url), rewards=rewards)).failure.reason == "Outage"
    refused = check(rows, Surroundings(sandbox_url=sandbox.sandbox_url, sandbox_token="x"), rewards=rewards)
    assert troubles(outcome(refused).checks) == [("rewards", "Error", "RewardFailed")]


@pytest.mark.parametrize(
    ("function", "gpus", "expected"),
    [
        ("good", 0, []),
        ("picky", 0, [("Warning", "RewardFailed")]),
        ("broken", 1, [("Error", "RewardFailed")]),
        ("silent", 0, [("Warning", "RewardIndifferent")]),
        ("constant", 0, [("Warning", "RewardIndifferent")]),
        ("by_row", 0, [("Warning", "RewardIndifferent")]),
        ("tagged", 0, []),
        ("for_verl", 0, []),
        ("remote", 0, [("Error", "Outage")]),
        ("on_gpu", 1, [("Warning", "NotChecked")]),
        ("on_gpu", 0, [("Error", "RewardFailed")]),
    ],
)
def test_users_own_reward(check, tmp_path, monkeypatch, function, gpus, expected):
    (tmp_path / "checked_rewards.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    rewards = [{"name": "custom", "function": f"checked_rewards:{function}"}]
    checks = check(SUMS, rewards=rewards, workers={"gpus": gpus})
    assert troubles(checks) == [("rewards", *each) for each in expected]


ONE_LINE = "<think> your working </think><answer> the result </answer>"
OWN_LINES = "<think>\n...\n</think>\n<answer>\n...\n</answer>"


@pytest.mark.parametrize(
    ("reward", "prompt", "is_warned"),
    [
        ({"name": "format"}, f"Use <think> </think> and <answer> </answer> tags, i.e., {ONE_LINE}", True),
        ({"name": "format"}, OWN_LINES.replace("\n", "\\n"), True),
        ({"name": "tag_count"}, ONE_LINE, True),
        ({"name": "code_format"}, ONE_LINE, True),
        ({"name": "format", "pattern": "<think>.*</think><answer>.*</answer>"}, OWN_LINES, True),
        ({"name": "custom", "function": "checked_layouts:strict_format"}, ONE_LINE, True),
        ({"name": "custom", "function": "checked_layouts:strict_format"}, OWN_LINES, False),
        ({"name": "format"}, f"Not {ONE_LINE}, but\n{OWN_LINES}", False),
        ({"name": "format"}, "Use <think> </think> and <answer> </answer> tags.", False),
        ({"name": "format", "pattern": r"<think>.*</think><answer>\d+</answer>"}, ONE_LINE, False),
    ],
)
def test_a_layout_that_the_prompt_shows_must_earn_the_format_reward(
    check, tmp_path, monkeypatch, reward, prompt, is_warned
):
    source = "def strict_format(completions, **_):\n return ['<think>\\n' in text for text in completions]"
    (tmp_path / "checked_layouts.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    checks = check(SUMS, rewards=[reward], dataset={"systemPrompt": prompt, "maxPromptTokens": 400})
    assert troubles(checks) == [("rewards", "Warning", "LayoutNotRewarded")] * is_warned
