"""Python programs behave in the jail as they do in a process of their own."""

import subprocess
import sys
import textwrap

import pytest

from grpo_api.grading import Limits
from support.router import request_for, suite, verdicts

INPUT = "3 é\r\n1 2 3\n".encode() + b"\xff\n"
DEEP = "import sys\nsys.setrecursionlimit(10**6)\n"

PROGRAMS = {
    "input": "print(ascii([input(), input(), input()]))",
    "iteration": "import sys\nfor line in sys.stdin: print(line.split())",
    "buffer": "import sys\nr = sys.stdin.buffer.readline\nsys.stdout.buffer.write(r() + r() + r())",
    "open-0": "print(open(0, 'rb').read())",
    "dev-stdin": "print(open('/dev/stdin', 'rb').read(), file=open('/dev/stdout', 'w'))",
    "fstat": "import os\nos.write(1, os.read(0, os.fstat(0).st_size))",
    "mmap": "import mmap\nprint(mmap.mmap(0, 0, access=mmap.ACCESS_READ).readline())",
    "fileinput": "import fileinput\nprint(len(list(fileinput.input())))",
    "end-of-input": "while True: print(len(input()))",
    "global": "n = 1\ndef f():\n    global n\n    n += 1\nf()\nprint(n, __name__)",
    "quit": "print(1)\nquit()\nprint(2)",
    "exit-status": "print(1)\nexit(3)",
    "exit-text": "raise SystemExit('no')",
    "exit-256": "print(1)\nraise SystemExit(256)",
    "hard-exit": "import os\nprint(1, flush=True)\nprint(2)\nos._exit(0)",
    "abort": "import os\nos.abort()",
    "exit-handlers": "import atexit\natexit.register(print, 1)\natexit.register(print, 2)",
    "buffered-until-exit": """
        import atexit, io, sys
        sys.stdout = held = io.StringIO()
        atexit.register(lambda: sys.__stdout__.write(held.getvalue()))
        print(1)
    """,
    "file-left-open": "out = open(1, 'w')\nout.write('1')",
    "replaced-stdout": "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint(1)",
    "closed-stdout": "import sys\nprint(1)\nsys.stdout.close()",
    "finalizer": "class A:\n    def __del__(self): print(text)\ntext = 'gone'\na = A()",
    "late-thread": "import threading\nthreading.Timer(0.03, print, [1]).start()",
    "daemon-thread": "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    "failing-thread": "import threading\nthreading.Thread(target=lambda: 1 / 0).start()\nprint(1)",
    "thread-pool": "import concurrent.futures as c\nc.ThreadPoolExecutor().submit(print, 1)",
    "huge-thread-stack": """
        import functools, sys, threading
        sys.setrecursionlimit(1 << 25)
        threading.stack_size(1 << 30)
        depth = functools.cache(lambda n: n and depth(n - 1) + 1)
        threading.Thread(target=lambda: print(depth(30000))).start()
    """,
    "deep-recursion": DEEP + "f = lambda n: n and f(n - 1) + 1\nprint(f(10**5))",
    "default-recursion": "f = lambda n: n and f(n - 1) + 1\nprint(f(995))",
    "endless-recursion": "f = lambda: f()\nf()",
    "own-stack-limit": "from resource import *\nsetrlimit(RLIMIT_STACK, [getrlimit(RLIMIT_STACK)[1]] * 2)",
    "alarm": "import signal\nsignal.signal(14, lambda *_: exit())\nsignal.setitimer(0, 0.01)\nsignal.pause()",
    "future": "from __future__ import annotations\ndef f(x: Missing): pass\nprint(f.__annotations__)",
    "pickle": "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
    "asyncio": "import asyncio\nprint(asyncio.run(asyncio.sleep(0, 1)))",
    "child-process": "import subprocess\np = subprocess.Popen(['sleep', '9'])\np.kill()\nprint(p.wait())",
    "temporary-file": "import tempfile\nwith tempfile.TemporaryFile() as f: print(f.write(b'abc'))",
    "long-path": "import os\nfor _ in range(16): os.mkdir('x' * 255); os.chdir('x' * 255)",
    "numpy": "import numpy\nprint(numpy.eye(2) @ numpy.ones(2))",
    "emoji": "print('\U0001f600')",
    "latin-1": b"# coding: latin-1\nprint('\xe9')",
    "byte-order-mark": b"\xef\xbb\xbfprint(1)\r\n",
    "empty": "",
}


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_output_and_exit_status_are_those_of_a_real_process(router, tmp_path, source):
    source = textwrap.dedent(source).encode() if isinstance(source, str) else source
    (tmp_path / "main.py").write_bytes(source)
    (tmp_path / "input").write_bytes(INPUT)
    with (tmp_path / "input").open() as stdin:
        command = [sys.executable, "-X", "utf8", "main.py"]
        real = subprocess.run(command, cwd=tmp_path, stdin=stdin, capture_output=True, env={})
    # The second test runs from the bytecode of the first.
    grade = router.grade(suite(*[(INPUT, real.stdout)] * 2, limits=Limits(memory_mib=256)), source)
    assert verdicts(grade) == ["RuntimeError" if real.returncode else "Passed"] * 2, grade.detail


def test_recursion_through_c_has_more_stack_than_the_usual_eight_megabytes(router):
    source = DEEP + "f = lambda n: n and sum(map(f, [n - 1])) + 1\nprint(f(40000))"
    if sys.version_info >= (3, 12):
        pytest.skip("Python itself limits recursion through C")
    assert router.grade(suite(("", "40000")), source).passed


@pytest.mark.parametrize("draw", ["random.random()", "numpy.random.rand()"])
def test_forks_do_not_share_random_numbers(router, draw):
    source = f"import {draw.split('.')[0]}\nraise SystemExit(str({draw}))  # "
    first, second = router.send(request_for(suite(), source + "1"))[0], router.grade(suite(), source + "2")
    assert float(first.detail) != float(second.detail)


def test_a_slow_or_crashing_test_costs_only_itself(router):
    source = "n = int(input())\nwhile n == 1: pass\nprint(6 // n)"
    tests = [("2", "3"), ("1", "6"), ("0", "0"), ("3", "1"), ("6", "1")]
    limits = Limits(time_seconds=0.2)
    grade = router.grade(suite(*tests, limits=limits), source)
    assert verdicts(grade) == ["Passed", "TimeLimit", "RuntimeError", "WrongAnswer", "Passed"]
    assert grade.score == 0.4
    grade = router.grade(suite(*tests, limits=limits, stop_at_first_failure=True), source)
    assert verdicts(grade) == ["Passed", "TimeLimit", "Skipped", "Skipped", "Skipped"]


@pytest.mark.parametrize("source", [b"def f(:", b"print(1)\0", b"'\xff'", b"-" * 100_000 + b"1"], ids=len)
def test_invalid_source_is_a_compile_error(router, source):
    grade = router.grade(suite(("", ""), ("", "")), source)
    assert verdicts(grade) == ["CompileError"] * 2
    assert "Error" in grade.detail


def test_a_program_cannot_claim_a_compile_error(router):
    assert verdicts(router.grade(suite(), "raise SyntaxError('x')")) == ["RuntimeError"]


def test_large_input_and_output_pass_whole(router):
    text = b"1234567 \n" * 2_200_000
    source = "import sys\nsys.stdout.buffer.write(sys.stdin.buffer.read())"
    assert verdicts(router.grade(suite((text, text)), source)) == ["Passed"]


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("class Solution:\n    def add(self, a, b): return [a + b]", "Passed"),
        ("def add(a, b):\n    print('noise')\n    return (a + b,)", "Passed"),
        ("def add(a, b): return [a + b]\nif __name__ == '__main__': input()", "Passed"),
        ("import numpy\ndef add(a, b): return numpy.array([a + b])", "Passed"),
        ("def add(a, b): return [a - b]", "WrongAnswer"),
        ("def add(a, b): print([a + b])", "WrongAnswer"),
        ("class Any(list):\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()", "WrongAnswer"),
        ("class Any:\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()", "RuntimeError"),
        ("def add(a, b): exit(0)", "RuntimeError"),
        ("def other(a, b): return [a + b]", "RuntimeError"),
    ],
)
def test_a_function_must_return_the_value(router, source, verdict):
    assert verdicts(router.grade(suite(("[1, 2]", "[3]"), function="add"), source)) == [verdict]


@pytest.mark.parametrize("test", [("1", "1"), ("[1]", "one")])
def test_a_function_test_that_is_not_json_is_the_suites_fault(router, test):
    grade = router.grade(suite(test, function="f"), "def f(x): return x")
    assert (grade.failure.reason, grade.score) == ("BadSuite", None)
    assert "test 1" in grade.failure.message


def test_the_preamble_gives_livecodebenchs_names_only_on_request(router):
    source = "def f(x: List[int]): return [pow(2, 5, 7), gcd(*x), heapq.nsmallest(1, x), len(str(10**5000))]"
    test = ("[[6, 4]]", "[4, 2, [4], 5001]")
    assert verdicts(router.grade(suite(test, function="f", preamble=True), source)) == ["Passed"]
    assert verdicts(router.grade(suite(test, function="f"), source)) == ["RuntimeError"]


@pytest.mark.parametrize(
    "source", ["open('output.txt', 'w').write(open('input.txt').read())", "print(input())"]
)
def test_file_io_accepts_files_and_streams(router, source):
    assert verdicts(router.grade(suite(("a", "a"), ("b", "c"), file_io=True), source)) == [
        "Passed",
        "WrongAnswer",
    ]
