"""A rule holds its CEL and its Python together."""

from dataclasses import replace

import pytest

from grpo_api.base import Problem, Rule, TransitionRule

EVEN = Rule[int](cel="self % 2 == 0", is_broken=lambda n: n % 2 == 1, message="must be even", field="size")


def test_rule_cannot_be_written_without_its_python():
    with pytest.raises(TypeError, match="is_broken"):
        Rule(cel="self.size > 0", message="must be positive")


def test_only_a_rule_that_reads_the_old_object_is_left_to_the_api_server():
    with pytest.raises(ValueError, match="write it as a Rule"):
        TransitionRule(cel="self.size > 0", message="must be positive", field="size")


def test_broken_rule_gives_its_field_and_message():
    assert EVEN.check(2) is None
    assert EVEN.check(3) == Problem("size", "must be even")


def test_python_can_say_more_than_the_api_server():
    rule = replace(EVEN, explain=lambda n, message: f"{message}; try {n + 1}", python_field="sizes[0]")
    assert rule.check(3) == Problem("sizes[0]", "must be even; try 4")
