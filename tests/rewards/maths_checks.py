"""Judges maths in the test's own process, and makes wrong answers from right ones."""

import re

from grpo_trainer.rewards.maths.extraction import gold_values
from grpo_trainer.rewards.maths.golds import accepted_answers
from grpo_trainer.rewards.maths.judging import is_spelled_as_gold, verdict_by_value
from grpo_trainer.rewards.maths.questions import Verdict


def pairs(table):
    return [tuple(side.strip() for side in line.split(" ¦ ")) for line in table.strip().splitlines()]


def boxed(answer):
    return f"So the answer is $\\boxed{{{answer}}}$."


def has_value_of(cell, reply):
    golds = [value for gold in accepted_answers(cell) for value in gold_values(gold)]
    return verdict_by_value(golds, reply) is Verdict.RIGHT


def is_right(cell, reply):
    return is_spelled_as_gold(accepted_answers(cell), reply) or has_value_of(cell, reply)


def with_one_number_changed(text):
    """The text once for each run of digits in it, with another last digit there."""
    return [
        f"{text[: digits.end() - 1]}{'1234567898'[int(digits[0][-1])]}{text[digits.end() :]}"
        for digits in re.finditer("[0-9]+", text)
    ]
