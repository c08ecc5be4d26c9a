"""A benchmark of one's own whose tests are code, in the columns of a public data set."""

import pytest

from benchmarks.bench import run
from rewards.harness import fenced
from support.runs import write_rows

pytestmark = pytest.mark.xdist_group("benchmarks")


def test_a_check_function_gets_the_entry_point_and_helpers_of_its_row(tmp_path, sandbox):
    problem = {
        "id": "twice",
        "prompt": 'def add(a, b):\n    return a + b\n\ndef twice(n):\n    """Doubles n."""\n',
        "entry_point": "twice",
        "test": "def check(candidate):\n    assert candidate(5) == 10\n",
    }
    answers = [{"id": "twice", "completion": fenced(f"def twice(n): return add(n, {b})")} for b in "n1"]
    [result], _ = run(
        tmp_path / "out",
        "custom",
        graders=sandbox,
        path=write_rows(tmp_path / "problems.jsonl", [problem]),
        completionsPath=write_rows(tmp_path / "given.jsonl", answers),
        reward={"name": "binary_code", "column": "test"},
    )
    assert result.values == [1, 0]
