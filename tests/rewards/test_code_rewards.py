"""code, binary_code and weighted_binary_code_reward, through a real router."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.grading import MAX_TESTS
from grpo_api.rewards import Reward
from grpo_trainer.rewards.code.reading import read_problem, why_unusable
from rewards.harness import ADD, SUMS, fenced, grade, make_grader, sample, service, tagged, values
from support.router import needs_compiler

ALL_THREE = ["code", "binary_code", "weighted_binary_code_reward"]
SOLUTION = "class Solution:\n    def add(self, a: List[int], b: int):\n        return sum(a) + b"


def program(code, tests=SUMS, language="python", **row):
    return sample(fenced(code, language), verification_info=tests, **row)


def one_test(given, wanted):
    return {"test_cases": [{"input": given, "output": wanted}]}


def test_the_three_formulas(router):
    samples = [
        program(ADD),
        program("print(2)"),
        program("print("),
        sample("No idea.", verification_info=SUMS),
    ]
    scores = grade(ALL_THREE, samples, sandbox_url=router.url)
    assert scores.values == [[1, 1, 1.1], [0.25, 0, 0.025], [0, 0, 0], [0, 0, 0]]
    assert (scores.counts["compile_errors"], scores.counts["no_code"], scores.counts["outages"]) == (1, 1, 0)


def test_the_whole_output_and_the_exit_status_count(router):
    codes = [r"print('1  \r\n2\n')", "print(1)", r"print('1\n2\n3')", r"print('1\n2'); exit(3)", "pass"]
    samples = [program(code, one_test("", "1\n2\n")) for code in codes]
    assert values("binary_code", samples, sandbox_url=router.url) == [1, 0, 0, 0, 0]


def test_a_slow_or_crashing_test_costs_that_test_alone(router):
    code = "a, b = map(int, input().split())\nwhile a == 0: pass\nassert a != 1\nprint(a + b)"
    scores = grade([{"name": "code", "timeoutSeconds": 0.2}], [program(code)], sandbox_url=router.url)
    assert scores.values == [[0.5]]
    assert scores.counts["code_timeouts"] == 1


def test_one_failure_among_many_tests_is_not_a_pass(router):
    tests = [{"input": f"{a} 0", "output": str(a)} for a in range(110)] + [{"input": "1 1", "output": "3"}]
    assert values("binary_code", [program(ADD, tests)], sandbox_url=router.url) == [0]


def test_a_program_in_the_thinking_is_not_run(router):
    texts = [tagged(fenced(ADD), thought=fenced("print(0)")), tagged("Done.", thought=fenced(ADD))]
    samples = [sample(text, verification_info=SUMS) for text in texts]
    assert values("binary_code", samples, sandbox_url=router.url) == [1, 0]


def test_parameters_reach_the_router(router):
    rewards = [
        "code",
        {"name": "code", "alias": "close", "floatTolerance": 1e-3},
        {"name": "code", "alias": "words", "comparison": "Tokens"},
        {"name": "code", "alias": "small", "memoryMib": 64},
    ]
    codes = ["print('0.3333 1')", r"print('0.33333\n1')", "x = b'x' * 200_000_000; print('0.33333 1')"]
    samples = [program(code, one_test("", "0.33333 1")) for code in codes]
    assert grade(rewards, samples, sandbox_url=router.url).values == [
        [0, 1, 0, 0],
        [0, 0, 1, 0],
        [1, 1, 1, 0],
    ]


@needs_compiler
def test_the_rows_language_is_run(router):
    code = '#include <cstdio>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d\\n", a + b); }'
    samples = [program(code, {**SUMS, "language": "cpp"}, "c++"), program(ADD, {**SUMS, "language": "cpp"})]
    assert values("code", samples, sandbox_url=router.url) == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        json.dumps(SUMS),
        repr(SUMS),
        {"language": None, "test_cases": json.dumps(SUMS["test_cases"])},
        {"test_cases": [{"input": "1 2", "output": 3, "type": "stdin_stdout", "fn_name": None}]},
        {"inputs": [["1 2"]], "outputs": [["3"]], "fn_name": None, "test_cases": None},
        {"input": ["1 2"], "output": ["3"]},
        [{"input": "1 2", "output": "3", "testtype": "stdin"}],
        [{"input": {"stdin": "1 2"}, "output": {"stdout": "3"}}],
    ],
)
def test_formats_of_tests_on_standard_input(router, tests):
    samples = [program(ADD, tests), program("print(-1)", tests)]
    assert values("code", samples, sandbox_url=router.url) == [1, 0]


@pytest.mark.parametrize(
    ("tests", "row"),
    [
        (
            {"test_cases": [{"type": "function_call", "fn_name": "add", "input": [[1, 2], 3], "output": 6}]},
            {},
        ),
        ({"fn_name": "add", "test_cases": [{"input": "[[1, 2], 3]", "output": "6"}]}, {}),
        ({"fn_name": "add", "inputs": [[[1, 2], 3]], "outputs": [[6]]}, {}),
        (
            [{"testtype": "functional", "input": "[1, 2]\n3", "output": "6"}],
            {"metadata": '{"func_name": "add"}'},
        ),
    ],
)
def test_formats_of_function_calls(router, tests, row):
    always_equal = "class Any:\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()"
    codes = [SOLUTION, "def add(a, b): return sum(a) + b", "def add(a, b): print(6)", always_equal, "exit(0)"]
    samples = [program(code, tests, **row) for code in codes]
    assert values("code", samples, sandbox_url=router.url) == [1, 1, 0, 0, 0]


def test_a_list_on_one_line_is_one_argument_in_livecodebenchs_format(router):
    tests = {"fn_name": "total", "inputs": ["[1, 2]"], "outputs": ["3"]}
    assert values("code", [program("def total(a): return sum(a)", tests)], sandbox_url=router.url) == [1]


def test_a_row_without_tests_gives_no_reward_and_is_counted(router):
    empty = [None, "", float("nan"), {"test_cases": []}, {"language": "python", "test_cases": None}]
    scores = grade(["code", "format"], [program(ADD, tests) for tests in empty], sandbox_url=router.url)
    assert scores.values == [[None, 0]] * 5
    assert scores.counts["no_tests"] == 5
    assert all("has no tests" in why_unusable(Reward(name="code"), {"verification_info": e}) for e in empty)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("{broken", "holds text that is not JSON"),
        (7, "not a list of tests"),
        ({"tests": []}, "has no test_cases, only tests"),
        ({"test_cases": [["1", "2"]]}, "test 1 .* with no input or output"),
        ({"test_cases": [{"input": None, "output": None}]}, "test 1 .* with no input or output"),
        ({"inputs": ["1"], "outputs": []}, "not lists of one length"),
        ({**SUMS, "language": "java"}, "the language is 'java'"),
        ([{"input": "", "output": "", "type": "pytest"}], "has the type 'pytest'"),
        ([{"input": "[]", "output": "1", "type": "function_call"}], "they name none"),
        ([{"input": "[]", "output": "1", "fn_name": "a b"}], "cannot take this row's function"),
    ],
)
def test_a_row_with_bad_tests_is_dropped_and_counted_even_if_there_is_no_program(router, tests, message):
    samples = [program(ADD), sample("No idea.", verification_info=tests, group=1)]
    with make_grader(["code", "format"], sandbox_url=router.url) as grader:
        grades = grader.grade(samples)
        scores = grader.settle(grades)
    assert (scores.values, scores.counts["bad_rows"]) == ([[1, 0], [None, None]], 1)
    assert re.match(f"reward code: .*{message}", grades[1].marks[0].detail)
    assert why_unusable(Reward(name="code"), samples[1].row) == grades[1].marks[0].detail


KEYS = ["inputs", "outputs", "input", "output", "fn_name", "test_cases", "type", "language", "pytest", "test"]
WORDS = ["assert f(1)", "def check(c): assert c()", "def test_f(): assert f()", "functional", "f", "[1]", "{"]
CELLS = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.binary(max_size=2)
    | st.text(max_size=3)
    | st.sampled_from(WORDS),
    lambda cells: st.lists(cells, max_size=3) | st.dictionaries(st.sampled_from(KEYS), cells, max_size=4),
    max_leaves=8,
)
COLUMNS = {
    "code": ["verification_info", "entry_point", "prompt", "test_imports"],
    "cf_code": ["official_tests", "time_limit", "generated_checker"],
    "ioi_code": ["id", "grader_files", "test_cases", "test_names"],
}


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.sampled_from(list(COLUMNS)), st.lists(CELLS, min_size=4, max_size=4))
def test_whatever_a_row_holds_it_is_read_or_gets_a_reason(name, cells):
    reward, row = Reward(name=name), dict(zip(COLUMNS[name], cells, strict=False))
    if reason := why_unusable(reward, row):
        assert reason.startswith(f"reward {name}: ")
    else:
        assert read_problem(reward, row).parts


@pytest.mark.parametrize(("rewards", "stops_early"), [(["binary_code"], True), (ALL_THREE, False)])
def test_equal_work_is_sent_once_and_only_binary_rewards_stop_early(router, rewards, stops_early):
    requests = []
    with service(lambda body: requests.append(body) or router.port) as url:
        grade(rewards, [program(ADD), program("pass"), program(ADD)], sandbox_url=url)
    (request,) = requests
    assert len(request["programs"]) == 2
    assert [suite["stopAtFirstFailure"] for suite in request["suites"]] == [stops_early]


def test_tests_too_large_for_one_request_go_in_parts(router):
    blanks = " " * 9_000_000
    tests = [{"input": f"{a} 2{blanks}", "output": str(a + 2)} for a in (0, 1)]
    samples = [program(code, tests) for code in (ADD, "print(2)", "print(3)")]
    scores = grade(["code", "binary_code"], samples, sandbox_url=router.url)
    assert scores.values == [[1, 1], [0.5, 0], [0.5, 0]]


def test_later_parts_are_not_sent_after_a_failure(router):
    requests = []
    tests = SUMS["test_cases"] * (MAX_TESTS // 2)
    with service(lambda body: requests.append(body) or router.port) as url:
        assert values("binary_code", [program("print(2)", tests)], sandbox_url=url) == [0]
    assert [len(request["suites"][0]["tests"]) for request in requests] == [MAX_TESTS]
