"""Which answer a reply ends on, and which a cell of the data holds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.rewards.maths.equality import equal
from grpo_trainer.rewards.maths.extraction import final_answer, gold_values
from grpo_trainer.rewards.maths.reading import read
from rewards.maths_checks import boxed, has_value_of


def ends_on(reply, expected):
    answer = final_answer(reply)
    return answer is not None and equal(read(expected), answer)


@pytest.mark.parametrize(
    "reply",
    [
        "7",
        "7.",
        "$7$",
        "**7**",
        r"\boxed{7}",
        r"$\boxed 7$",
        r"\fbox{7}",
        r"\boxed{\boxed{7}}",
        r"\boxed{\textbf{7}}",
        r"\boxed{7}. Check: 7 * 2 = 14.",
        r"\boxed{7}. This answer is correct.",
        r"\boxed{7}, so I put it in \boxed{}.",
        r"First I got \boxed{5}, but a sign was off, and so it is \boxed{7}.",
        r"\boxed{5}. Wait, that's wrong. It is 7.",
        r"\boxed{5}. On second thought, the final answer is **7**.",
        "\\boxed{7}\n\n**Final Answer**\n\\boxed{7}",
        "<answer>7</answer>",
        "<answer>\n$x = 7$\n</answer>",
        "<answer>\nShe has 7 apples left.\n</answer>",
        "\\boxed{5} <answer>The sum is \\boxed{7}</answer> 9",
        "<answer>5</answer> I mean <answer>7</answer>",
        "3 + 4 is what we need.\n#### 7",
        "The answer is 7",
        "The answer is seven.",
        "The answer is 7!",
        "The answer is 7, because 3 and 4 make that.",
        "The answer is 7 (3 plus 4).",
        "The answer is 7. It took 2 steps.",
        "The final answer is $7$. I hope it is correct.",
        "Answer: 7 apples",
        "**Answer:** 7",
        "**Answer: 7**",
        "**Final Answer**: She has 7 apples.",
        "### Final Answer\n7",
        "The answer is:\n\\[\n7\n\\]",
        "To find the answer: add them.\n3 + 4 = 7",
        "So she has **7** apples after 2 days.",
        "So she earns **$7 per day** for 2 days.",
        "**Step 2:** the total is **7 apples**.",
        "It costs $3 for one and $4 for the other, so the total is $7.",
        "She makes $7 every day.",
        "3 + 4 = 7",
        "3+4=7.",
        "3 + 4 equals 7.",
        "3 plus 4 is equal to 7",
        "The sum of 3 and 4 is 7.",
        "The sum of 3 and 4 is 7. Let me know if you need more help!",
        "The sum of 3 and 4 is 7. This is because 3",
        "3 + 4 = 7\n\nSo, 3 +",
        "7 is the sum of 3 and 4.",
        "The answer to 3 + 4 is 7.",
        r"Therefore, \( x = 7 \).",
        "We add.\n\n$$\n3 + 4 = 7\n$$",
        "2 + 1 = 3, and 3 + 4 = 7.",
        "3 + 4 = 7 is often the first sum",
        "3 + 4 = 7.\n\nSo, the answer is",
        "3 + 4 = 7<|im_end|>",
        "1. Add 3 and 4.\n2. The result is 7.",
        "It is 7 m.",
        "There are **7** ways.\n\nThis took 3 steps.",
        r"The answer is \(7\), as shown.",
        "The answer is 7. This answer is correct.",
        "The answer is 7. To check the answer: 7 * 2 = 14.",
        r"\boxed{7}. If the answer is 8, the sum is too large.",
        r"\boxed{\text{The answer is } 7}",
        "答案是 7。",
        r"\boxed{\text{Answer: } 7}",
        r"\boxed{\color{red}{7}}",
        r"\boxed{**7**}",
        r"\boxed{7}. (If order mattered, the answer would be 14.)",
        "If she has 3 and buys 4, the answer would be 7.",
        "\\boxed{7}\nI have used the \\boxed{answer} format.",
        r"\boxed{\sum_{k=3}^{4} k = 7}",
        r"\boxed{\lim_{x \to 0} f(x) = \frac{14}{2} = 7}",
        r"\boxed{E(X \mid Y = 3) = 7}",
        r"\boxed{f(3, 4) = 7}",
        r"\boxed{\large \underline{7}}",
        r"\boxed{5}. Wait, let me look again. Actually it is 7.",
        r"\boxed{5}. Hmm, let me recompute: 3 + 4 = 7. So the result is **7**.",
        r"\boxed{7}. Wait, let me check: 7 * 2 = 14. So it is correct.",
        r"\boxed{7}. Twice that is asked next. So the result is 14.",
        "Tom will have 7 apples left after 5 days.",
        '```json\n{"steps": "3 + 4", "answer": "7"}\n```',
        '{"answer": 7}',
        "<SOLUTION>7</SOLUTION>",
        r"<solution>Half of it is 3.5.</solution> So \boxed{7}.",
        "The answer is 7<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
    ],
)
def test_the_final_answer_is_found(reply):
    assert ends_on(reply, "7")


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "3 + 4",
        "What is 3 + 4?",
        "The answer is 3 + 4.",
        "The sum is 3 + 4",
        "4 + 3 = 3 + 4",
        "<answer>3 + 5 = 7</answer>",
        "Is it 7?",
        "5 6 7",
        "5, 6, 7",
        "7, 8, 9",
        "5\n6\n7",
        "- 5\n- 6\n- 7",
        "6 or 7",
        "It is 6 or 7.",
        "It is 7 or 8.",
        "It is **6** or **7**.",
        "3 + 4 = 6 or 3 + 4 = 7",
        "Maybe 6. Maybe 7.",
        "The answer is 7 or 8.",
        "The answer is 7, 8 or 9.",
        "The answer is 7, or maybe it is 8.",
        "The answer is between 7 and 9.",
        "The answer is not 7.",
        "It isn't 7.",
        "It is more than 7.",
        "It is negative 7.",
        "7 is not the answer.",
        "The answer is 7 million.",
        "The answer is 7 and a half.",
        "The answer is 7/2.",
        "The answer is 7x.",
        "The answer is 7.5.",
        "The answer is -7.",
        "The answer is 17.",
        "It is 7 squared.",
        "It is 7. No, that is wrong.",
        "3 + 4 = 7. Then 7 + 1 = 8.",
        r"\boxed{6} \boxed{7}",
        r"$\boxed{6}$ or $\boxed{7}$",
        r"\boxed{7}, but a sign was off, and so it is \boxed{8}.",
        r"\boxed{7}. Actually, the answer is 8.",
        r"\boxed{7}. Wait, let me look again. Actually it is 8.",
        '{"answer": "7 or 8"}',
        r"\boxed{7} was a first try. Now \boxed{\frac{1",
        r"\boxed{7\unknown}. 7",
        r"\boxed{7",
        r"\boxed{\sum_{k=7}^{9} k}",
        r"\boxed{\sum_k a_k = 6 \text{ or } 7}",
        r"\boxed{f(1, 2) = 6, f(2, 1) = 7}",
        r"\boxed{\max a_k >= 7}",
        r"\boxed{\max a_k \ne 6 \text{ or } x = 7}",
        r"\boxed{7}. I misread it, so the answer would be 8.",
        r"\boxed{7} <answer>8</answer>",
        "<answer>7",
        "<answer>6</answer><answer>7</answer>",
        r"\boxed{6} or it could be \boxed{7}",
        "**6** **7**",
        "The answer is 7\n8\n9",
        "The answer is the square root of 7.",
        "The answer is 7 out of 9.",
        "The answer is 7 hours 30 minutes.",
        "The answer is **7**/2.",
        "I cannot add 7.",
        "**Step 7**\nWe add them.",
        "#### 7 ways to add\nThere are many.",
    ],
)
def test_guesses_echoes_and_dropped_answers_are_not_the_answer(reply):
    assert not ends_on(reply, "7")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (r"So $x = \boxed{1}$ or $x = \boxed{-2}$.", "-2, 1"),
        ("The roots are 1 and -2.", "-2, 1"),
        ("So x = 1 or x = -2.", "-2, 1"),
        (r"It is $\boxed{1\frac12}$, or $\boxed{\frac32}$ inches.", "1.5"),
        (r"\boxed{\left\{ 1, 2 \right\}}", "1, 2"),
        ("It is -5.", "-5"),
        ("It is sin(5).", r"\sin 5"),
        ("The point is (3, -1).", "(3,-1)"),
        ("The total is $1,250.50.", "1250.5"),
        ("The population is 3 million people.", "3000000"),
        ("The probability is 3/8.", "0.375"),
        ("The side is 2√3 cm.", r"\sqrt{12}"),
        (r"The area is $\frac{\pi}{2}$ square units.", r"\pi/2"),
        ("The answer is x^2 + 2x + 1.", "(x+1)^2"),
        ("The line is y = 2x + 3.", "y - 3 = 2x"),
        ("The answer is (B).", "B"),
        ("Answer: B", r"\text{(B)}"),
        ("The fastest is **Evelyn**.", r"\text{Evelyn}"),
        ("<answer>east</answer>", r"\text{east}"),
    ],
)
def test_answers_of_other_kinds_are_found(reply, expected):
    assert ends_on(reply, expected)


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        (r"We have $2x = 10$, so $x = \boxed{5}$. Note that 6 fails.", "5"),
        ("She sells 16 - 7 = <<16-7=9>>9 eggs.\n#### 1,009", "1009"),
        ("Adding them, the answer is 12.", "12"),
        ("We add 5 and 7, which gives 12.", "12"),
        (r"\frac{3}{4}", "0.75"),
        (r"$\frac{3}{4}$", "0.75"),
        ("Since $f(1) = 3$, the minimum is $7$.", "7"),
        ("Ann has 3 bags * 4 pears = 12 pears.\nBo has 12 pears - 2 pears = 10 pears.", "10"),
        ("3 + 4", "7"),
        (" 025\n", "25"),
        ("Answer: **12**", "12"),
        ("abx + c", "c + xba"),
        ("p - q", "-q + p"),
        ("Yes", r"\text{yes}"),
    ],
)
def test_gold_is_read_as_people_store_it(gold, expected):
    assert has_value_of(gold, boxed(expected))


@pytest.mark.parametrize(
    ("reply", "is_g"),
    [
        ("The answer is G since I tried them all.", True),
        ("The answer is (G), because 3 + 4 = 7.", True),
        ("The answer is **G** (the heaviest).", True),
        ("So the correct option is (G).", True),
        ("The best choice is **G) 12 m**", True),
        ("The answer is G, since it is either that or H.", False),
        ("The answer is G or H, since both are even.", False),
        ("The answer is H since G is odd.", False),
    ],
)
def test_an_option_may_come_with_its_reason(reply, is_g):
    assert has_value_of("G", reply) == is_g


def test_long_and_unbalanced_text_is_searched_in_reasonable_time():
    # With a search that backtracks, each of these takes hours.
    for noise in ("$" + r"\frac\alpha " * 60, "$a " * 30_000, r"\( " * 30_000, "It is 3 and " * 30_000):
        assert ends_on(f"{noise}.\n\nThe sum is 7.", "7")


PIECES = [r"\boxed{", "}", "{", "$", "**", "<answer>", "</answer>", "answer is ", "####", "\n", " or ", "="]
PIECES += [r"\frac", "(", ")", ",", ".", "^", "-", "x", "2", "0", " ", r"\pm", r"\text{a}", "\\", "!", "|"]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_nothing_before_the_answer_tags_changes_the_answer(noise):
    final_answer(noise)
    gold_values(noise)
    assert ends_on(f"{noise}\nFinally:\n<answer>41</answer>", "41")
