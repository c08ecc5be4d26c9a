"""Rewards that read only the text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.rewards import Reward
from grpo_trainer.rewards import layout, shaping
from rewards.harness import fenced, grade, sample, tagged, values

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("completion", "whole", "tags"),
    [
        (tagged("7"), 1, 1),
        (f"\n {tagged('7')}\n", 1, 1),
        (tagged("7").replace("\n", "\r\n"), 1, 1),
        (tagged("7").replace("</think>\n", "</think>\n\n"), 1, 1),
        (tagged("7") + "\nAnd more.", 0, 1),
        ("Well. " + tagged("7"), 0, 1),
        (tagged("7\n</answer>\n<answer>\n8"), 0, 0.5),
        ("\n<answer>\n7\n</answer>\n<think>\nHm.\n</think>\n", 0, 0.5),
        ("<think>Hm.</think><answer>7</answer>", 0, 0),
        ("<think>\nHm.\n</think>\n7", 0, 0.5),
        ("", 0, 0),
    ],
)
def test_format_and_tag_count(completion, whole, tags):
    assert grade(["format", "tag_count"], [sample(completion)]).values == [[whole, tags]]


def test_a_think_tag_that_the_template_opened_counts_as_the_models():
    rest = tagged(fenced("pass")).removeprefix("<think>\n")
    samples = [
        sample(rest, think_opened=True),
        sample("\n" + rest, think_opened=True),
        sample(rest),
        sample("<think>\n" + rest, think_opened=True),
    ]
    scores = grade(["format", "tag_count", "code_format"], samples)
    assert scores.values == [[1, 1, 1], [1, 1, 1], [0, 0.75, 0], [0, 0.75, 0]]


def test_a_pattern_must_match_the_whole_completion():
    texts = ["3 + 4 = 7", " 3 +\n4 = 7\n", "3 + 4 = 7, I think", "7"]
    assert values({"name": "format", "pattern": r".+ = \d+"}, list(map(sample, texts))) == [1, 1, 0, 0]


def test_a_pattern_that_backtracks_for_ever_is_stopped_and_counted():
    scores = grade([{"name": "format", "pattern": "(a|aa)+"}], [sample("a" * 200 + "b"), sample("aaa")])
    assert scores.values == [[0], [1]]
    assert scores.counts["pattern_timeouts"] == 1


@pytest.mark.parametrize(
    ("completion", "row", "expected"),
    [
        (tagged(fenced("pass")), {}, 1),
        (tagged(f"Here:\n{fenced('pass', 'py')}\nDone."), {}, 1),
        (tagged(fenced("int x;", "c++")), {"language": "cpp"}, 1),
        (tagged(fenced("int x;", "cpp")), {"verification_info": '{"language": "C++17"}'}, 1),
        (tagged(fenced("int x;", "cpp")), {}, 0),
        (tagged(fenced("let x;", "javascript")), {"language": "java"}, 0),
        (tagged("```python print(1)```"), {}, 0),
        (tagged("```python\npass"), {}, 0),
        (tagged(fenced("")), {}, 0),
        (tagged("See above.", thought=fenced("pass")), {}, 0),
        (fenced("pass"), {}, 0),
    ],
)
def test_code_format(completion, row, expected):
    assert values("code_format", [sample(completion, **row)]) == [expected]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("Step 1: add. Step 2: carry.", 2),
        ("1. Add\n2. Carry\n3. Check\n4. Rest", 3),
        ("First, add.\n- carry\n* check", 3),
        ("3.14 is near pi.\n-5 is negative.\n**Bold** is no bullet.\n---", 0),
    ],
)
def test_reasoning_steps(text, steps):
    assert values("reasoning_steps", [sample(text)]) == [steps / 3]


def test_repetition_penalty():
    reward = {"name": "repetition_penalty", "ngramSize": 2, "maxPenalty": -2}
    texts = ["a b c d", "A b a B a", "a", "", "好好好好好"]
    assert values(reward, list(map(sample, texts))) == [0, -1, 0, 0, -1.5]


def test_soft_overlong_punishment_counts_tokens():
    samples = [sample("text", tokens=tokens) for tokens in (60, 75, 80, 100, 101)]
    assert values("soft_overlong_punishment", samples, max_completion_tokens=100) == [0, 0, -0.2, -1, -1]
    hard_limit = {"name": "soft_overlong_punishment", "maxTokens": 80, "rampTokens": 0}
    assert values(hard_limit, samples) == [0, 0, 0, -1, -1]


@seeded
@given(st.integers(0, 5000), st.integers(0, 5000))
def test_cosine_favours_short_right_and_long_wrong_answers_at_any_length(one, other):
    short, long = sorted((one, other))
    right, wrong = (
        [shaping.cosine(Reward(name="cosine"), length, correct=correct) for length in (short, long)]
        for correct in (True, False)
    )
    assert 1 >= right[0] >= right[1] >= 0.5
    assert -1 <= wrong[0] <= wrong[1] <= -0.5


@seeded
@given(st.lists(st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "\n", "x"])).map("".join))
def test_any_further_tag_breaks_the_format(inside):
    for text in (tagged(inside), tagged("x", thought=inside)):
        is_clean = "<" not in inside
        assert (layout.answer_section(text) is not None) == is_clean
        assert (layout.tag_count(text) == 1) == is_clean
