"""The maths reader takes any text, and judges by meaning: formulas are held against exact arithmetic."""

import json
import re
import warnings
from fractions import Fraction

import pytest

from fuzz.campaign import IS_LONG, Hang, cpu_limit, fuzz
from fuzz.mutations import TEXTS, garbled, mutated
from grpo_trainer.rewards.maths.extraction import final_answer, gold_values
from grpo_trainer.rewards.maths.golds import accepted_answers, gold_fault
from grpo_trainer.rewards.maths.judging import is_spelled_as_gold, verdict_by_value
from rewards.maths_checks import boxed, is_right
from support.runs import ROOT

GOLDS = [line for line in (ROOT / "tests/rewards/textbook_golds.txt").read_text().splitlines() if line]
PIECES = [
    *sorted({piece for gold in GOLDS for piece in re.findall(r"\\[a-zA-Z]+\{?|[^\w\s]", gold)}),
    *TEXTS,
    *(
        "{",
        "}",
        "(",
        ")",
        "^",
        "_",
        "!",
        "0",
        "^{0}",
        "/0",
        r"\infty",
        "1e999",
        "9" * 4400,
        "(" * 300,
        "½",
        "\ud800",
    ),
    *(
        r"\boxed{",
        "<answer>",
        "</answer>",
        "</think>",
        "####",
        "**",
        " or ",
        " and ",
        " percent",
        " million",
        r"\\",
    ),
    *(r"\pmod 0", r"\binom{", r"\lfloor", r"\sqrt[0]", r"\overline{3}", "_2", r"\ud800", r"\u12", '["', '"]'),
]
FRAMES = [
    *("@", r"\boxed{@}", "<answer>@</answer>", "So the answer is $@$.", "It takes @ days.\n#### @", "**@**"),
    *('{"answer": "@"}', r"\boxed{1}. Wait, so the result is @", "We get 3 + 4 = @, so x is @."),
]
# The reward's own limit is 5 s. A comparison may be costly, and is then counted as a time-out.
COMPARING_SECONDS = 1


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def test_any_text_is_read_without_an_error():
    def make(rng):
        texts = [rng.choice(GOLDS)] * 2 if rng.random() < 0.6 else ["".join(rng.choices(PIECES, k=3)), "1"]
        texts[1] = rng.choice(FRAMES).replace("@", texts[1])
        for _ in range(rng.choice([1, 1, 2, 4])):
            which = rng.randrange(2)
            texts[which] = garbled(rng, texts[which], PIECES)
        if IS_LONG and rng.random() < 0.01:  # as a model does that is caught in a loop
            which, loop = rng.randrange(2), "".join(rng.choices(PIECES, k=rng.choice([1, 2])))
            texts[which] = garbled(
                rng, texts[which], [loop * (rng.choice([3000, 30_000]) // (len(loop) + 1))]
            )
        gold, reply = texts
        return rng.choice([gold] * 5 + [json.dumps([gold, 1]), mutated(rng, [gold, [1, 2.5]])]), reply

    def check(given):
        cell, reply = given
        golds = accepted_answers(cell)
        assert bool(golds) == (gold_fault(cell) is None)
        values = [value for gold in golds for value in gold_values(gold)]
        is_spelled_as_gold(golds, reply)
        final_answer(reply)
        try:
            with cpu_limit(COMPARING_SECONDS):
                return [verdict_by_value(values, reply).value]
        except Hang:
            return ["timeout"]

    fuzz(make, check, cases=150, reaching=["right", "wrong", "no answer"])


def formula(rng, depth):
    """A tree of an operator and two operands, with whole numbers, decimals and variables as its leaves."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(
            [
                rng.randrange(10),
                rng.randrange(2000),
                f"{rng.randrange(30)}.{rng.choice([5, 25, 125])}",
                "x",
                "y",
            ]
        )
    operator = rng.choice("++--**//^~|")
    return (
        operator,
        formula(rng, depth - 1),
        rng.choice([2, 3, -1, -2]) if operator == "^" else formula(rng, depth - 1),
    )


def value_of(tree, at):
    if not isinstance(tree, tuple):
        return at[tree] if tree in at else Fraction(tree)
    operator, left, right = tree[0], value_of(tree[1], at), value_of(tree[2], at)
    if operator in "/^":
        return left / right if operator == "/" else left**right
    return {"+": left + right, "-": left - right, "*": left * right, "~": -left, "|": abs(left)}[operator]


def written(rng, tree):
    """In one of the notations that models use, and with only the brackets that it needs, or a few more."""
    if not isinstance(tree, tuple):
        return str(tree)
    operator, left, right = tree

    def part(operand, needs_brackets):
        text = written(rng, operand)
        if isinstance(operand, tuple) and (operand[0] in needs_brackets or rng.random() < 0.1):
            return rng.choice(["(%s)", r"\left(%s\right)", r"\bigl( %s \bigr)"]) % text
        return text

    if operator in "+*" and rng.random() < 0.5:
        left, right = right, left
    if operator in "+-":
        return part(left, "") + rng.choice(["%s", " %s "]) % operator + part(right, "+-~")
    if operator == "*":
        return (
            part(left, "+-/")
            + rng.choice([r" \cdot ", r" \times ", "*", " \N{MULTIPLICATION SIGN} "])
            + part(right, "+-~/")
        )
    if operator == "/" and rng.random() < 0.6:
        return rng.choice([r"\frac", r"\dfrac"]) + f"{{{part(left, '')}}}{{{part(right, '')}}}"
    if operator == "/":
        return part(left, "+-") + rng.choice(["/", r" \div "]) + part(right, "+-*/~")
    if operator == "^":
        return f"{part(left, '+-*/^~')}^{{{right}}}"
    return "-" + part(left, "+-~") if operator == "~" else rf"\left|{part(left, '')}\right|"


def near(rng, tree):
    """The tree with another leaf or operator."""
    if not isinstance(tree, tuple) or tree[0] == "^":
        return formula(rng, 0)
    operator, left, right = tree
    return rng.choice(
        [(rng.choice("+-*/"), left, right), (operator, near(rng, left), right), (operator, right, left)]
    )


@pytest.mark.parametrize(
    ("gold", "same", "different"),
    [
        (r"\lvert x+25 \rvert", r"\lvert -25-x \rvert", "x+25"),
        ("|x-1000|", "|1000-x|", "1000-x"),
        ("|x-12|+|x-13|", "|13-x|+|12-x|", "|2x-25|"),
        (r"\left|x+100 \pi y^2+500\right|", r"\left|500+100 \pi y^2+x\right|", r"x+100 \pi y^2+500"),
        (r"\left| |x|-200 \right|", r"\left| 200-|x| \right|", "200-|x|"),
        (r"\left|\frac{1}{x+50}\right|", r"\frac{1}{|x+50|}", r"\frac{1}{x+50}"),
        (r"\ln |x+20|", r"\ln (x+20)", r"\ln |x+21|"),
    ],
)
def test_absolute_values_are_compared_on_each_side_of_their_kinks(gold, same, different):
    assert (is_right(gold, boxed(same)), is_right(gold, boxed(different))) == (True, False)


def test_a_formula_is_right_exactly_if_it_has_the_golds_value():
    points = [
        {"x": Fraction(x, 7), "y": Fraction(y, 11)}
        for x, y in ((3, 5), (-9, 2), (10**6, -(10**5)), (-(10**7), 10**9))
    ]

    def make(rng):
        while True:
            gold = formula(rng, rng.choice([1, 2, 2, 3]))
            other = near(rng, gold)
            try:
                values = [[value_of(tree, at) for at in points] for tree in (gold, other)]
            except ZeroDivisionError:
                continue
            same = [written(rng, gold)]
            if len(set(values[0])) == 1:
                same.append(rf"\frac{{{values[0][0].numerator}}}{{{values[0][0].denominator}}}")
            # A decimal of six digits passes for the number that rounds to it.
            differs = any(abs(a - b) > abs(a) / 1000 for a, b in zip(*values, strict=True))
            return written(rng, gold), same, written(rng, other) if differs else None

    def check(given):
        gold, same, different = given
        for answer in same:
            assert is_right(gold, boxed(answer)), answer
        assert different is None or not is_right(gold, boxed(different))
        return ["number" if len(same) > 1 else "formula"]

    fuzz(make, check, cases=80, reaching=["number", "formula"])
