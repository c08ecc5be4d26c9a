"""Function-call tests under the conventions of APPS, TACO and verl, through a real router."""

import pytest

from rewards.harness import ADD, SUMS, fenced, sample, values


def paired(inputs, outputs):
    return {"fn_name": "f", "inputs": inputs, "outputs": outputs}


def typed(given, wanted, kind="function_call"):
    return {"test_cases": [{"type": kind, "fn_name": "f", "input": given, "output": wanted}]}


# The tests, and the right and the wrong function as the text after `lambda`.
CASES = {
    "wrapped-text": (paired(["3", "5"], ["[6]", "[10]"]), "n: 2 * n", "n: [[2 * n]]"),
    "wrapped-values": (paired([[3], [5]], [[6], [10]]), "n: 2 * n", "n: 6"),
    "wrapped-list": (paired(["2", "0"], ["[[0, 1]]", "[[]]"]), "n: tuple(range(n))", "n: 0"),
    "wrapped-string": (paired(['"ab"'], ['["ba"]']), "s: s[::-1]", "s: list(s[::-1])"),
    "wrapped-null": (paired(["1"], ["[null]"]), "n: None", "n: []"),
    "list-of-one": (paired([[[1, 4]], [[9, 2]]], [[4], [2]]), "a: a[1:]", "a: a[:1]"),
    "not-always-one": (paired(["1", "2"], ["[0]", "[0, 1]"]), "n: [*range(n)]", "n: [0, 1] if n > 1 else 0"),
    "first-item-only": (paired(["2"], ["[0, 1]"]), "n: [*range(n)]", "n: 0"),
    "functional-is-never-wrapped": (typed("3", "[6]", "functional"), "n: [2 * n]", "n: 2 * n"),
    "tuples": (paired(["1\n2"], ["[[[1, 2], [2, 1]]]"]), "a, b: [(a, b), (b, a)]", "a, b: [(a, b)]"),
    "integer-keys": (paired(['{"5": 2, "-1": 1}', "{}"], ["4", "0"]), "d: sum(d)", "d: len(d)"),
    "integer-keys-as-values": (paired([[{"5": "2"}]], [["2"]]), "d: d[5]", "d: d['5']"),
    "nested-integer-keys": (paired(['1\n{"1": {"2": 7}}'], ["7"]), "n, g: g[n][2]", "n, g: g[n]"),
    "integer-keys-in-the-result": (paired(["2"], ['{"2": 4}']), "n: {n: n * n}", "n: {n * n: n}"),
    "wrapped-dict": (paired(["2"], ['[{"2": 4}]']), "n: {n: n * n}", "n: {}"),
    "keys-of-a-literal": (typed("[{5: 2, 'a': 1}]", "3"), "d: d[5] + d['a']", "d: d['5'] + d['a']"),
    "words-in-another-test": (paired(['{"1": 2}', '{"a": 2}'], ['"1"', '"a"']), "d: min(d)", "d: 1"),
    "leading-zeros": (paired(['{"007": 2}'], ["3"]), "d: len(min(d))", "d: len(str(int(min(d))))"),
    "digits-as-text": (paired(['{"2": "abc"}\n"2"'], ['"abc"']), "d, key: d[key]", "d, key: d[int(key)]"),
    "keys-as-stored": (typed([{"5": 2}], 2), "d: d['5']", "d: d[5]"),
    "the-key-that-we-use": (typed([{"$items": [[1, 2]]}], ["$items", 1]), "d: [*d, 1]", "d: [*d]"),
    "no-arguments": (paired([""], ["[1]"]), ": 1", ": 2"),
    "implicit-names": (
        paired(["[2, 2, 4]"], ["[2, 8, 2, 2]"]),
        "a: [Counter(a)[2], reduce(add, a), math.gcd(*a), bisect_left(a, 3)] if List and inf else 0",
        "a: missing(a)",
    ),
    "deep-recursion": (paired(["200000"], ["200000"]), "n: n and f(n - 1) + 1", "n: n - 1"),
}


@pytest.mark.parametrize(("tests", "right", "wrong"), CASES.values(), ids=CASES)
def test_a_right_function_passes_and_a_wrong_one_fails(router, tests, right, wrong):
    method = f"g = lambda {right}\nclass Solution:\n    def f(self, *args): return g(*args)".replace(
        " f(n", " g(n"
    )
    codes = [f"f = lambda {right}", method, f"f = lambda {wrong}"]
    samples = [sample(fenced(code), verification_info=tests) for code in codes]
    assert values("binary_code", samples, sandbox_url=router.url) == [1, 1, 0]


def test_livecodebenchs_comparison_takes_tests_and_blocks_as_that_benchmark_does(router):
    tests = paired(['{"5": 2}'], ["[2]"])
    right = fenced("def f(d): return [d['5']]")
    replies = [right, fenced("def f(d): return d['5']"), f"{right}\n{fenced('f({})')}"]
    reward = {"name": "binary_code", "comparison": "LiveCodeBench"}
    samples = [sample(reply, verification_info=tests) for reply in replies]
    assert values(reward, samples, sandbox_url=router.url) == [1, 0, 0]


@pytest.mark.parametrize(
    ("tests", "right", "wrong", "use"),
    [
        (paired(["3"], ["9"]), "def f(n): return n * n", "def f(n): return n", "print(f(4))"),
        (SUMS, ADD, ADD.replace("+", "-"), "a, b = 1, 2\nprint(a + b)"),
    ],
    ids=["function", "standard-input"],
)
def test_the_last_program_is_graded_and_not_the_block_that_shows_its_use(router, tests, right, wrong, use):
    replies = [(right, use), (wrong, right, use), (right, wrong, use)]
    samples = [sample("\n".join(map(fenced, reply)), verification_info=tests) for reply in replies]
    assert values("binary_code", samples, sandbox_url=router.url) == [1, 1, 0]
