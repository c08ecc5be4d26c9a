"""Scores programs against tests that are code, through a real router."""

import textwrap

import pytest

from rewards.harness import fenced, grade, sample

POINT = """
class Point:
    def __init__(self, x, y): self.x, self.y = x, y
    def __eq__(self, other): return (self.x, self.y) == (other.x, other.y)
    def __hash__(self): return hash((self.x, self.y))
    def __lt__(self, other): return self.x < other.x
    def __add__(self, other): return Point(self.x + other.x, self.y + other.y)
    def __mul__(self, scale): return Point(self.x * scale, self.y * scale)
    def __abs__(self): return (self.x ** 2 + self.y ** 2) ** 0.5
    def __repr__(self): return f"<{self.x}, {self.y}>"
"""


def scores(router, pairs):
    samples = [
        sample(fenced(textwrap.dedent(code)), verification_info=tests, group=group)
        for group, (code, tests) in enumerate(pairs)
    ]
    return [row[0] for row in grade(["code"], samples, sandbox_url=router.url).values]


def slow_except(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]
