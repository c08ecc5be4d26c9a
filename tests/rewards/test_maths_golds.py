"""Which answers a cell of the data accepts, and which cells are no gold."""

from decimal import Decimal

import numpy
import pytest

from grpo_trainer.rewards.maths.golds import accepted_answers, gold_fault


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        (" 073\n", ["073"]),
        (0, ["0"]),
        (False, ["False"]),
        (0.1 + 0.2, ["0.3"]),
        (Decimal("2.50"), ["2.50"]),
        (numpy.int64(7), ["7"]),
        (numpy.float32(0.1), ["0.1"]),
        ("None", ["None"]),
        ("Na", ["Na"]),
        (r"\frac{1}{", [r"\frac{1}{"]),
        (["1/2", 0.5, None, "", "1/2"], ["1/2", "0.5"]),
        ([1, 2], ["1", "2"]),
        ([[1, 2], "x"], ["[1, 2]", "x"]),
        (numpy.array(["a", "b"], dtype=object), ["a", "b"]),
        (numpy.array([1.5, numpy.nan]), ["1.5"]),
        (numpy.array(3), ["3"]),
        (r'["\\frac{3}{4}", "0.75"]', [r"\frac{3}{4}", "0.75"]),
        (r'["\frac{3}{4}", "\theta"]', [r"\frac{3}{4}", r"\theta"]),
        (r'["\u03c0", 3.14]', ["π", "3.14"]),
        ("""['42', "y'"]""", ["42", "y'"]),
        ("['a' 'b']", ["a", "b"]),
        ("[1, 2]", ["[1, 2]"]),
        ('["[1, 2]"]', ["[1, 2]"]),
        ("[x', y']", ["[x', y']"]),
    ],
)
def test_a_cell_gives_its_answers(cell, answers):
    assert list(accepted_answers(cell)) == answers
    assert gold_fault(cell) is None


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([None, "", " \n"], "is empty"),
        ([float("nan"), "nan", "N/A", "proof", "$$", r"\boxed{}"], "which is no answer"),
        ([[], [None, ""], "[]", '[""]', numpy.array([])], "which is no answer"),
        ([{"value": 7}, [{"value": 7}]], "which is an object"),
        ([b"7"], "which is not text"),
    ],
)
def test_a_cell_without_an_answer_says_why(cells, cause):
    for cell in cells:
        assert accepted_answers(cell) == ()
        assert cause in gold_fault(cell)
