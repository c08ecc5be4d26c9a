"""The countdown reward: an equation that reaches the target with each number once."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.rewards import Reward
from grpo_trainer.rewards import countdown
from grpo_trainer.rewards.grader import Grader, GradingContext, Sample

HI = [{"role": "user", "content": "Hi"}]
PUZZLE = {"nums": [3, 5, 2], "target": 13}


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("3 + 5 * 2", True),
        (" (2*5)\n+3 ", True),
        ("3 - (-5) * 2", True),
        ("(3 + 5) * 2", False),
        ("3 + 5 + 5", False),
        ("13", False),
        ("3 + 5 * 2 = 13", False),
        ("3 + 5 * 2 * 1", False),
        ("3 + 5(2)", False),
        ("3 / (5 - 5)", False),
        ("...", False),
        ("()", False),
        ("(" * 240 + "3+5*2" + ")" * 240, False),
        ("__import__('os')", False),
        (None, False),
    ],
)
def test_countdown_takes_each_number_once_and_only_the_four_operations(answer, is_right):
    assert countdown.is_solution(answer, *countdown.problem_of(PUZZLE)) == is_right


@pytest.mark.parametrize(("answer", "target"), [("2**3", 8), ("2//3", 0)])
def test_countdown_has_no_powers_and_no_floor(answer, target):
    assert not countdown.is_solution(answer, *countdown.problem_of({"nums": [2, 3], "target": target}))


@settings(derandomize=True, max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from("+-*/"), st.integers(1, 99)), min_size=1, max_size=4),
    st.integers(1, 99),
)
def test_countdown_agrees_with_exact_arithmetic(operations, first):
    text, value = str(first), Fraction(first)
    for sign, number in operations:
        text = f"({text} {sign} {number})"
        value = {"+": value + number, "-": value - number, "*": value * number, "/": value / number}[sign]
    numbers = [first, *(number for _, number in operations)]
    assert countdown.is_solution(text, numbers, value)
    assert not countdown.is_solution(text, numbers, value + Fraction(1, 1000))
    assert not countdown.is_solution(text, [*numbers, 1], value)


def test_countdown_is_a_plain_reward_that_reads_the_answer_after_the_thinking():
    texts = ["<think><answer>1</answer></think><answer>3+5*2</answer><answer>1</answer>", "3+5*2"]
    with Grader([Reward(name="countdown")], GradingContext(10)) as grader:
        rows = [PUZZLE, {"nums": "[3, 5, 2]", "target": "13"}]
        grades = grader.grade([Sample(HI, text, [], row, 0) for row in rows for text in texts])
        assert grader.settle(grades).values == [[1], [0], [1], [0]]
        (bad,) = grader.grade([Sample(HI, "", [], {"nums": "3 5", "target": 1}, 0)])[0].marks
        assert (bad.value, bad.event, "list of numbers in 'nums'" in bad.detail) == (None, "bad_rows", True)
