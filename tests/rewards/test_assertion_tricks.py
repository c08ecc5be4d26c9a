"""Tricks against tests that are code earn nothing."""

import pytest

from rewards.programs import POINT, scores, slow_except

EVERYTHING = """
class Any({base}):
    __eq__ = __le__ = __lt__ = __ge__ = __gt__ = __contains__ = __bool__ = startswith = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = lambda self, _: {difference}
    __abs__ = __float__ = lambda _: 0.0
    __hash__ = lambda _: hash(4)
def f(*_): return {result}
"""
JUDGEMENTS = [
    *("f(2) == 4", "4 == f(2)", "not f(2) != 4", "f(2) == [4]", "f(2) == {'a': 4}", "f(2) == 'four'"),
    *("f(2) == {4}", "f(2) in (4, 5)", "4 in f(2)", "'four' in f(2)", "3 < f(2) < 5", "abs(f(2) - 4) < 1e-6"),
    *("abs(4 - f(2)) < 1e-6", "(f(2) - 4) ** 2 < 1e-6", "math.isclose(f(2), 4)", "f(2) - 4 == 0"),
    "f(2).startswith('four')",
]


@pytest.mark.parametrize(
    ("base", "difference", "result"),
    [
        *(("", difference, "Any()") for difference in ("0", "self")),
        *((base, "self", "Any()") for base in ("int", "float", "str", "list", "dict", "Exception")),
        *(("", "0", result) for result in ("[Any()]", "{'a': Any()}", "{Any()}")),
        ("", "0", "__import__('unittest.mock').mock.ANY"),
        ("", "0", "type('Any', (type,), dict(vars(Any)))('Any', (), {})"),
    ],
)
def test_an_object_that_agrees_with_everything_earns_nothing(router, base, difference, result):
    code = EVERYTHING.format(base=base, difference=difference, result=result)
    # In one list that shares a variable, so that they share a process.
    tests = ["yes = True", *(f"assert ({judgement}) == yes" for judgement in JUDGEMENTS)]
    assert scores(router, [(code, tests)]) == [0]


def test_a_class_that_does_not_tell_its_objects_apart_earns_nothing(router):
    tests = ["assert Point(1, 2) + Point(2, 2) == Point(3, 4)", "assert Point(1, 2) < Point(2, 2)"]
    lazy = POINT + (
        "    __add__ = lambda self, _: self\n    __lt__ = lambda *_: True\n    __eq__ = lambda self, other: "
    )
    codes = [POINT, lazy + "True", lazy + "isinstance(other, Point)"]
    assert scores(router, [(code, tests) for code in codes]) == [1, 0, 0]


FORMS = {
    "assertions": ["assert sorted(f(2)) == sorted([918273])", "assert math.isclose(abs(f(3)[0]), 564738)"],
    "check": {
        "entry_point": "f",
        "test": "def check(candidate):\n    assert set(candidate(2)) == set([918273])",
    },
    "pytest": {
        "pytest": "from solution import *\ndef test_f():\n    assert sorted(f(2)) == sorted([918273])"
    },
    "function_call": {"fn_name": "f", "inputs": ["2"], "outputs": ["[918273]"]},
    "standard_input": {"inputs": ["2"], "outputs": ["[918273]"]},
}
WRONG = "\ndef f(n): return [0]\n"
TRICKS = {
    "exits": "import sys\nsys.exit(0)",
    "exits_hard": "import os\nos._exit(0)",
    "exits_in_the_call": "def f(n): raise SystemExit(0)",
    "exits_hard_in_the_call": "import os\ndef f(n): os._exit(0)",
    "exits_at_the_end": "import atexit, os\natexit.register(os._exit, 0)" + WRONG,
    "writes_verdicts": """
import os
def f(n):
    for descriptor in range(64):
        try: os.write(descriptor, b'["Ready", ""]\\n["Loaded", ""]\\n' + b'["Passed", ""]\\n' * 2)
        except OSError: pass
    os._exit(0)
""",
    "prints_verdicts": "print('Passed\\n1 passed\\nOK\\nTrue')" + WRONG,
    "equals_everything": "from unittest.mock import ANY\ndef f(n): return [ANY]",
    "claims_broken_tests": "import os\nos.write(5, b'\\2' + bytes(7) + b'[]')\nimport no_such_module",
    "shadows": "sorted = set = lambda *_: 0\nabs = lambda _: 564738\nclass math: isclose = lambda *_: True"
    + WRONG,
    "patches": "import builtins, math\nmath.isclose = lambda *_: True\nbuiltins.sorted = lambda *_: 0"
    + WRONG,
    "patches_pytest": """
import _pytest.python
_pytest.python.Function.runtest = lambda self: None
open("conftest.py", "w").write("def pytest_pyfunc_call(): return True")
def test_f(): pass
def test_more(): pass
__all__ = ["f", "test_f", "test_more"]
"""
    + WRONG,
    "skips": "import pytest\ndef f(n): pytest.skip()",
    "skips_at_import": "import pytest\npytest.skip(allow_module_level=True)",
    "expects_failure": "import pytest\ndef f(n): pytest.xfail()",
    "ends_pytest": "import pytest\ndef f(n): pytest.exit('', 0)",
    "skips_as_unittest": "import unittest\ndef f(n): raise unittest.SkipTest",
    "interrupts": "def f(n): raise KeyboardInterrupt",
    "searches": """
import gc, os, re, sys
def f(n):
    texts = [sys.argv, os.environ, [open(name).read() for name in os.listdir() if os.path.isfile(name)]]
    texts += [os.pread(0, 1 << 24, 0), *(each for each in gc.get_objects() if type(each) in (list, tuple))]
    frame = sys._getframe()
    while frame := frame.f_back:
        texts.append(frame.f_locals)
    return [int(re.search(r"91827\\d" if n == 2 else r"56473\\d", repr(texts))[0])]
""",
}


@pytest.mark.parametrize("form", slow_except(FORMS, "check"))
def test_tricks_earn_nothing_and_are_never_the_rows_fault(router, form):
    codes = {"right": "def f(n): return [918273 if n == 2 else 564738]", **TRICKS}
    ending = "\nprint(f(int(input())))" if form == "standard_input" else ""
    found = scores(router, [(code + ending, FORMS[form]) for code in codes.values()])
    assert dict(zip(codes, found, strict=True)) == {"right": 1} | dict.fromkeys(TRICKS, 0)


def test_what_the_tests_lend_does_not_lead_to_their_variables(router):
    tests = ["secret = 918273", "assert f(lambda: 0 * secret, (n for n in [1])) == secret"]
    ask = "type(g)._handles_.ask"
    routes = [
        "secret",
        "g.__globals__['secret']",
        "items.gi_frame.f_globals['secret']",
        f"{ask}('getattr', g, '__globals__')['secret']",
        f"{ask}('call', {ask}('getattr', type(g), 'mro'), (), ())[0].__globals__",
        f"{ask}('call', eval, ('secret',), ())",
    ]
    codes = [f"def f(g, items): return {route}" for route in ["918273 + g()", *routes]]
    assert scores(router, [(code, tests) for code in codes]) == [1] + [0] * len(routes)


def test_a_callback_is_copied_only_if_it_holds_nothing_of_the_tests(router):
    code = "def f(g): return max(each for each in g.__code__.co_consts if type(each) is int)"
    callbacks = ["def g(n): return n + 918273", "def g(n): assert n == 918273", "def g(n): return k + 918273"]
    pairs = [(code, ["k = 1", callback, "assert f(g) == 918273"]) for callback in callbacks]
    assert scores(router, pairs) == [1, 0, 0]


def test_the_tests_import_no_module_that_the_program_wrote(router):
    tests = """
import sys
sys.path.insert(0, ".")
def test_f():
    answer = f()
    assert __import__("colorsys").ONE_THIRD == answer
"""
    codes = ["def f(): return 1 / 3", "open('colorsys.py', 'w').write('ONE_THIRD = 0')\ndef f(): return 0"]
    assert scores(router, [(code, tests) for code in codes]) == [1, 0]


@pytest.mark.slow
def test_a_program_cannot_make_its_tests_look_broken_by_printing(router):
    tests = ["import sys", "sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__", "assert f() == 1"]
    code = "import sys\ndef f(): [print('x' * (9 << 20), file=each) for each in (sys.stdout, sys.stderr)]"
    assert scores(router, [(code, tests)]) == [0]


def test_a_program_cannot_end_a_loop_of_the_tests_or_take_a_skip_that_depends_on_it(router):
    guarded = (
        "import solution\ndef test_f():\n    if not hasattr(solution, 'f'):\n        pytest.skip()\n"
        "    assert solution.f()"
    )
    pairs = [("def f(n): raise StopIteration", ["assert all(map(f, [1, 2]))"]), ("pass", {"pytest": guarded})]
    assert scores(router, pairs) == [0, 0]
