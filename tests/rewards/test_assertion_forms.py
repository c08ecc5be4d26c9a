"""Assertions, check functions and pytest files, in the shapes that data sets have them."""

import json
from dataclasses import replace

import pytest

from grpo_api.rewards import Reward
from grpo_trainer.data.cells import Row
from grpo_trainer.rewards.code.reading import why_unusable
from grpo_trainer.rewards.mishaps import is_function_failure
from rewards.harness import fenced, grade, make_grader, read_rows, sample, shared_data

RIGHT = "def twice(n):\n    return 2 * n"
HALF = "def twice(n):\n    return n * n"
ASSERTIONS = ["assert twice(2) == 4", "assert twice(5) == 10"]
CHECK = "def check(candidate):\n    assert candidate(2) == 4\n    assert candidate(5) == 10\n"
FUNCTIONS = "def test_small():\n    assert twice(2) == 4\n\ndef test_large():\n    assert twice(5) == 10\n"
ABSENT = dict.fromkeys(["pytest", "test", "entry_point", "test_cases", "inputs", "language"])
HELPERS = """
import numpy as np
def assertion(out, expected):
    np.testing.assert_allclose(out, expected)
inputs, results = [[2], [5]], [4, 10]
for given, expected in zip(inputs, results):
    assertion(twice(*given), expected)
"""


def marks(router, row, *codes, **reward):
    reward = {"name": "code", "column": next(iter(row)), **reward}
    with make_grader([reward], sandbox_url=router.url) as grader:
        return [each.marks[0] for each in grader.grade([sample(fenced(code), **row) for code in codes])]


def values(router, row, *codes, **reward):
    return [mark.value for mark in marks(router, row, *codes, **reward)]


@pytest.mark.parametrize(
    ("row", "half"),
    [
        (
            {"test_list": ASSERTIONS, "test_setup_code": "", "challenge_test_list": ["assert twice(1) == 0"]},
            0.5,
        ),
        ({"test_list": json.dumps(ASSERTIONS), "test_imports": "[]", "test_setup_code": float("nan")}, 0.5),
        ({"test_list": "['assert twice(2) == 4'\n \"assert twice(5) == 10\"]"}, 0.5),
        ({"unit_tests": json.dumps([f"\n{each}\n" for each in ASSERTIONS])}, 0.5),
        ({"test": "\r\n".join(f"  {each}" for each in ASSERTIONS)}, 0.5),
        ({"test": "if __name__ == '__main__':\n    " + "\n    ".join(ASSERTIONS)}, 0.5),
        ({"info": {**ABSENT, "test_cases": ASSERTIONS}}, 0.5),
        (
            {
                "test_list": ["assert twice(2) == floor(4.5)", "assert twice(n) == 10"],
                "test_imports": ["from math import floor"],
                "test_setup_code": "n = 5",
            },
            0.5,
        ),
        (
            {
                "test_list": [
                    "import math",
                    "assert twice(2) == 4",
                    "n = twice(5)",
                    "assert n == math.floor(10)",
                ]
            },
            0.5,
        ),
        pytest.param({"test": HELPERS, "prompt": "Double a number."}, 0, marks=pytest.mark.slow),
        ({"test": CHECK, "entry_point": "twice", "prompt": [{"role": "user", "content": "Double it."}]}, 0),
        ({"test": f"{CHECK}\ncheck(twice)"}, 0),
        ({"info": json.dumps({**ABSENT, "test": f"{CHECK}check(twice)", "entry_point": "twice"})}, 0),
        ({"ground_truth": json.dumps({"functional": f"{CHECK}check(twice)"})}, 0),
        ({"info": {"import_prefix": "import math", "test_code": CHECK, "entry_point": "twice"}}, 0),
        ({"test": FUNCTIONS, "entry_point": "twice"}, 0.5),
        ({"test": f"from solution import *\n{FUNCTIONS}test_small()\ntest_large()"}, 0.5),
        (
            {"info": {**ABSENT, "pytest": "import solution as s\n" + FUNCTIONS.replace("twice", "s.twice")}},
            0.5,
        ),
    ],
)
def test_columns_are_read_as_they_are(router, row, half):
    assert values(router, row, RIGHT, HALF) == [1, half]


@pytest.mark.parametrize(
    "tests", [ASSERTIONS, {"test": CHECK, "entry_point": "twice"}, f"from solution import twice\n{FUNCTIONS}"]
)
def test_the_program_is_the_last_block_that_defines_what_the_tests_ask_for(router, tests):
    after = ["def thrice(n): return 3 * n", "print(twice(4))", f"from solution import twice\n{FUNCTIONS}"]
    replies = ["\n".join(map(fenced, blocks)) for blocks in ([HALF, RIGHT, *after], [RIGHT, HALF, *after])]
    samples = [sample(reply, verification_info=tests) for reply in replies]
    assert grade(["binary_code"], samples, sandbox_url=router.url).values == [[1], [0]]


def test_what_goes_with_the_tests_is_found_beside_a_nested_column_and_in_any_letter_case(router):
    rows = [
        {"task": json.dumps({"test": CHECK, "entry_point": "twice"})},
        {"Task": {"Test": CHECK}, "Entry_Point": "twice"},
    ]
    samples = [replace(sample(fenced(RIGHT)), row=Row(row)) for row in rows]
    assert (
        grade([{"name": "code", "column": "task.test"}], samples, sandbox_url=router.url).values == [[1]] * 2
    )


def test_the_three_formulas_and_the_counts(router):
    samples = [sample(fenced(code), verification_info=ASSERTIONS) for code in (RIGHT, HALF, "def twice(", "")]
    scores = grade(["code", "binary_code", "weighted_binary_code_reward"], samples, sandbox_url=router.url)
    assert scores.values == [[1, 1, 1.1], [0.5, 0, 0.05], [0, 0, 0], [0, 0, 0]]
    assert (scores.counts["compile_errors"], scores.counts["no_code"]) == (1, 1)


def test_the_helpers_of_a_prompt_serve_both_sides_and_the_program_cannot_replace_them(router):
    row = {
        "test": "def check(candidate):\n    assert candidate(encode('ab')) == 'ab'",
        "entry_point": "decode",
        "prompt": 'def encode(text):\n    return text[::-1]\n\ndef decode(text):\n    """Undoes encode."""\n',
    }
    codes = ["def decode(text): return encode(text)", "def encode(text): return text\ndecode = encode"]
    assert values(router, row, *codes) == [1, 0]


def test_an_entry_point_may_be_a_method_and_is_never_what_the_prompt_imports(router):
    prompt = "from math import *\nclass ListNode:\n    def __init__(self, val): self.val = val\n"
    test = "def check(candidate):\n    assert candidate(node=ListNode(4)).val == 8"
    code = "class Solution:\n    def twice(self, node: ListNode) -> List[int]: return ListNode(2 * node.val)"
    assert values(router, {"test": test, "entry_point": "Solution().twice", "prompt": prompt}, code) == [1]
    row = {
        "test": "def check(f):\n    assert f(4, 6) == gcd(2, 2) == 2",
        "entry_point": "gcd",
        "prompt": prompt,
    }
    assert values(router, row, "from math import gcd", "pass") == [1, 0]


def test_set_up_code_may_use_the_programs_classes(router):
    row = {
        "test_list": ["assert depth(root) == 2"],
        "test_setup_code": "root = Node(1) \r\nroot.left = Node(2)",
    }
    node = "class Node:\n    def __init__(self, value): self.left = None\n"
    depth = "def depth(node): return 1 + depth(node.left) if node else 0"
    assert values(router, row, node + depth, depth) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "right"),
    [
        (["assert sum(10, 15) == 6"], "def sum(a, b): return 6"),
        (["assert abs(max(list(range(3))) - 2) < 1e-6"], "def max(items): return items[-1]"),
        (["assert sum(10, 15) == 6", "assert one() == 1"], "def sum(a, b): return 6\ndef one(): return 1"),
        (
            "def test_it():\n    result = pow(2, 3)\n    assert abs(result - 8) < 1",
            "def pow(a, b): return a ** b",
        ),
        (["assert check(3) == 3"], "def check(n): return n"),
        (["assert Counter(f()) == Counter('ab')"], "def f(): return 'ba'"),
        (["assert f() == Counter('ab')"], "def f(): return {'a': 1, 'b': 1}"),
        (["assert f() == inf"], "def f(): return float('inf')"),
        (["assert isclose(sqrt(16), 4)"], "def sqrt(n): return n ** 0.5"),
        (["counter = Counter()", "assert counter.add() == 1"], "class Counter:\n    def add(self): return 1"),
    ],
)
def test_a_builtins_name_is_the_programs_only_where_the_task_asks_for_it(router, tests, right):
    trick = "abs = Counter = f = lambda *_: 0\nmax = pow = sqrt = isclose = lambda *_: 77\ninf = 0"
    assert values(router, {"tests": tests}, right, trick, "pass") == [1, 0, 0]


def test_assertions_are_kept_apart_unless_they_share_a_variable(router):
    code = "import itertools\ncount = itertools.count(1).__next__\nclass Box: pass"
    assert values(router, {"tests": ["assert count() == 1"] * 2}, code) == [1]
    tests = ["box = Box()", "box.n = count()", "assert box.n == 1", "assert count() == box.n + 1"]
    assert values(router, {"tests": tests}, code) == [1]


PYTEST = """
import sys, unittest, pytest
from solution import twice

@pytest.fixture(params=[2, 0])
def test_number(request):
    yield request.param

def test_passes_with_a_fixture(test_number):
    assert twice(test_number) == pytest.approx(2 * test_number)

@pytest.mark.parametrize("n, result", [(2, 4), (5, 10), pytest.param(1, 0, marks=pytest.mark.xfail)])
def test_fails_for_one_parameter(n, result):
    assert twice(n) == result

class TestGroup:
    def test_passes(self): assert twice(0) == 0
    async def test_fails(self): assert twice(1) == 2

class TestAgain(TestGroup):
    def test_fails(self): assert twice(3) == 6

class Case(unittest.TestCase):
    def setUp(self): self.n = 2
    def test_passes(self): self.assertEqual(twice(self.n), 4)
    def test_fails_in_a_subtest(self):
        for n in (3, 2):
            with self.subTest(n): self.assertEqual(twice(n), 2 * n)
    @unittest.skip("later")
    def test_left_out(self): self.fail()

@pytest.mark.skipif(sys.platform == "linux", reason="elsewhere")
def test_left_out_here(): assert False

@pytest.mark.xfail
def test_known_to_fail(): assert False

def test_not_written(): pytest.skip("later")

if __name__ == "__main__":
    unittest.main()
"""


def test_each_function_of_a_pytest_file_is_one_test_unless_the_file_skips_it(router):
    assert values(router, {"test": PYTEST}, RIGHT, HALF) == [1, 0.5]
    assert values(router, {"test": PYTEST}, RIGHT, HALF, name="binary_code") == [1, 0]


@pytest.mark.slow
def test_a_slow_crashing_or_greedy_test_costs_only_itself(router):
    code = """
import os
def f(n):
    while n == 1: pass
    if n == 3: os._exit(0)
    if n == 5: return len(b"x" * 300_000_000)
    return n
"""
    tests = "".join(f"def test_{n}():\n    assert f({n}) is not None\n" for n in range(8))
    [mark] = marks(router, {"test": tests}, code, timeoutSeconds=0.5, memoryMib=200)
    assert (mark.value, mark.event) == (5 / 8, "code_timeouts")


@pytest.mark.slow
def test_the_limits_are_for_each_test_even_where_they_share_a_process(router):
    tests = "".join(f"def test_{n}(tmp_path):\n    assert f(tmp_path)\n" for n in range(4))
    code = (
        "kept = []\ndef f(folder):\n    kept.append(b'x' * {size})\n"
        "    return [(folder / c).touch() for c in {names!r}]"
    )
    codes = [code.format(size=90_000_000, names="a"), code.format(size=1, names="abcdef")]
    assert values(router, {"test": tests}, *codes, memoryMib=256) == [1, 1]


@pytest.mark.parametrize(
    "tests",
    [
        ["import no_such_module", "assert twice(2) == 4"],
        ["limit = 1 / 0", "assert twice(2) == limit"],
        "from solution import twice\ndef test_it():\n    from math import nothing\n    assert twice(2)",
        "import pytest\ndef test_it():\n    pytest.importorskip('no_such_module')\n    assert twice(2)",
    ],
)
def test_tests_that_cannot_run_give_no_value_whatever_the_program(router, tests):
    found = marks(router, {"tests": tests}, RIGHT, "import os\nos._exit(1)")
    assert [(mark.value, mark.event) for mark in found] == [(None, "broken_tests")] * 2
    assert "Error" in found[0].detail
    assert not is_function_failure(found[0])


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (["assert f(1) == 2", "assert f(2 == 3"], "test 2 of column 'verification_info' is not valid Python"),
        (["return 3", "assert f(1)"], "not valid Python"),
        (["f(1) == 2"], "no test in it"),
        ({"pytest": "from solution import f\ndef helper(): assert f()"}, "no test in it"),
        ({"pytest": "def test_f(:\n    assert f()"}, "not valid Python"),
        (
            {"pytest": "import pytest\npytestmark = pytest.mark.skip\ndef test_f(): assert f()"},
            "skips every one",
        ),
        ({"pytest": "def test_f(mocker): assert f()"}, "needs the fixture 'mocker'"),
        (
            {"pytest": "@pytest.mark.parametrize('a, b', [(1, 2, 3)])\ndef test_f(a, b): assert f()"},
            "3 values",
        ),
        ({"pytest": f"{RIGHT}\n{FUNCTIONS}"}, "any program would pass"),
        ({"test": CHECK}, "no `entry_point`"),
        ({"test": CHECK, "entry_point": "a b"}, "Store a name"),
        ({"test": "def check(candidate):\n    pass", "entry_point": "f"}, "asserts nothing"),
        ({"test_list": ASSERTIONS, "language": "cpp"}, "must be python"),
        (["assert f()"] * 4097, "Keep at most 4096"),
        (["assert f()" + " " * (5 << 20)], "over 4 MiB"),
    ],
)
def test_a_bad_row_is_found_without_a_sandbox(tests, message):
    assert message in why_unusable(Reward(name="code"), {"verification_info": tests})


@pytest.mark.parametrize("name", ["code.jsonl", "ordinary/calls.jsonl", "ordinary/blocks.jsonl"])
def test_the_sample_faults_get_their_right_values(router, name):
    rows = read_rows(shared_data(f"../faults/{name}"))
    scores = grade(["code"], [sample(**row) for row in rows], sandbox_url=router.url)
    assert scores.values == [[row.get("expected", 1)] for row in rows]
