"""Tests per CPU second through the sandbox router, beside one `python3 -c` for each test.

    python benchmarks/sandbox.py speed [--programs FILE.jsonl]
    python benchmarks/sandbox.py forms
    python benchmarks/sandbox.py memory [--tests 100000]

CPU time is user plus system time of every process involved, this client included. No two programs that the
router sees are equal, so it never answers from its cache. FILE has rows with `completion` (fenced Python),
`verification_info.test_cases` and `expected`; both sides must give `expected` for each row.
"""

import argparse
import contextlib
import functools
import http.client
import itertools
import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from grpo_api.contract import Env
from grpo_api.grading import (
    GRADE_PATH,
    MIB,
    Case,
    Grade,
    GradeReply,
    GradeRequest,
    Harness,
    Limits,
    Program,
    Suite,
    Verdict,
)
from grpo_api.rewards import DEFAULT_TEST_SECONDS
from grpo_sandbox.compare import output_matches

BATCH = 64
OPEN_R1_SECONDS = 5
TOKEN = os.urandom(16).hex()

_serial = itertools.count()


class Task(NamedTuple):
    source: str
    suite: Suite
    passes: bool


Grader = Callable[[Sequence[Task]], list[bool]]


def tiny_tasks(tests: int) -> list[Task]:
    cases = [Case(input=b"%d 7\n" % n, output=b"%d\n" % (n + 7)) for n in range(10)]
    task = Task("a, b = map(int, input().split())\nprint(a + b)\n", Suite(tests=cases), True)
    return [task] * (tests // 10)


def warm_up_tasks() -> list[Task]:
    """Starts every zygote, which happens once in a router's life."""
    return [*tiny_tasks(200), *[Task("import numpy", Suite(tests=[Case(input=b"")]), True)] * 20]


def read_tasks(path: Path, seconds: float) -> list[Task]:
    tasks = []
    for row in map(json.loads, path.read_text().splitlines()):
        cases = [Case(input=c["input"], output=c["output"]) for c in row["verification_info"]["test_cases"]]
        source = re.findall(r"```python\n(.*?)```", row["completion"], re.DOTALL)[-1]
        suite = Suite(tests=cases, limits=Limits(time_seconds=seconds))
        tasks.append(Task(source, suite, row["expected"] == 1))
    return tasks


def by_subprocess(python: str, tasks: Sequence[Task]) -> list[bool]:
    def passes(task: Task, case: Case) -> bool:
        limits = task.suite.limits
        with subprocess.Popen([python, "-c", task.source], stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
            # The router's limits, so that a program that runs into one costs both sides the same.
            resource.prlimit(process.pid, resource.RLIMIT_CPU, (int(limits.time_seconds),) * 2)
            resource.prlimit(process.pid, resource.RLIMIT_AS, (limits.memory_mib * MIB,) * 2)
            output, _ = process.communicate(case.input)
        return process.returncode == 0 and output_matches(output, case.output, task.suite.comparison)

    return [sum(passes(task, case) for case in task.suite.tests) == len(task.suite.tests) for task in tasks]


class Router:
    def __init__(self, workers: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-m", "grpo_sandbox", "--port", "0", "--workers", str(workers)],
            env={**os.environ, Env.SANDBOX_TOKEN: TOKEN},
            stdout=PIPE,
            text=True,
        )
        assert self.process.stdout
        address = self.process.stdout.readline().strip().removeprefix("listening on http://")
        if not address:
            sys.exit("The router did not start.")
        self._connection = http.client.HTTPConnection(address, timeout=60)

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()

    def grade(self, tasks: Sequence[Task]) -> list[bool]:
        return [grade.passed for grade in self.grades(tasks)]

    def grades(self, tasks: Sequence[Task]) -> Iterator[Grade]:
        for start in range(0, len(tasks), BATCH):
            batch = tasks[start : start + BATCH]
            programs = [
                Program(source=f"{task.source}\n# {next(_serial)}".encode(), suite=at)
                for at, task in enumerate(batch)
            ]
            body = GradeRequest(suites=[task.suite for task in batch], programs=programs).model_dump_json()
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}"}
            self._connection.request("POST", GRADE_PATH, body.encode(), headers)
            yield from GradeReply.model_validate_json(self._connection.getresponse().read()).grades

    def _stats(self) -> Iterator[list[str]]:
        """/proc/PID/stat of the router and its zygotes, from the field after the name."""
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                if str(self.process.pid) in (path.parent.name, fields[1]):
                    yield fields

    def cpu_seconds(self) -> float:
        """Includes every program, since a zygote's times include the children that it has waited for."""
        return sum(int(tick) for fields in self._stats() for tick in fields[11:15]) / os.sysconf("SC_CLK_TCK")

    def resident_mib(self) -> float:
        return sum(int(fields[21]) for fields in self._stats()) * resource.getpagesize() / 2**20


def cpu_per_test(router: Router, grade: Grader, tasks: Sequence[Task]) -> float:
    def used() -> float:
        own = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return router.cpu_seconds() + sum(usage.ru_utime + usage.ru_stime for usage in own)

    before = used()
    passed = grade(tasks)
    seconds = used() - before
    if wrong := [at + 1 for at, task in enumerate(tasks) if passed[at] != task.passes]:
        sys.exit(f"{grade} gave the wrong grade to programs {wrong}.")
    return seconds / sum(len(task.suite.tests) for task in tasks)


def speed(router: Router, flags: argparse.Namespace) -> None:
    # An empty environment, because installed packages can slow every start of the baseline.
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        compare(router, functools.partial(by_subprocess, f"{folder}/bin/python3"), flags)


def compare(router: Router, baseline_grade: Grader, flags: argparse.Namespace) -> None:
    workloads = {"tiny programs": tiny_tasks(500)}
    if flags.programs:
        for seconds in (DEFAULT_TEST_SECONDS, OPEN_R1_SECONDS):
            tasks = workloads[f"all graded programs, {seconds} s limit"] = read_tasks(flags.programs, seconds)
        # An endless loop costs both sides the time limit, which says nothing about either.
        endless = [
            any(result.verdict in (Verdict.TIME_LIMIT, Verdict.MEMORY_LIMIT) for result in grade.results)
            for grade in router.grades(tasks)
        ]
        workloads[f"without the {sum(endless)} that run into a limit"] = [
            task for task, dropped in zip(tasks, endless, strict=True) if not dropped
        ]
    print("| Programs | Tests | `python3 -c`, tests per CPU second | Router | Ratio (range) |")
    print("| --- | --- | --- | --- | --- |")
    for name, tasks in workloads.items():
        rounds = [
            (cpu_per_test(router, baseline_grade, tasks), cpu_per_test(router, router.grade, tasks))
            for _ in range(flags.rounds)
        ]
        baseline, ours = (1 / statistics.median(side) for side in zip(*rounds, strict=True))
        ratios = [slow / fast for slow, fast in rounds]
        print(
            f"| {name} | {sum(len(task.suite.tests) for task in tasks)} | {baseline:.0f} | {ours:.0f} "
            f"| {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) |",
            flush=True,
        )


def forms(router: Router, flags: argparse.Namespace) -> None:
    """Prints what a test costs in each form, with a program that does next to nothing."""
    add = "def add(a, b):\n    return a + b\n"
    calls = [Case(input=f"[{n}, 7]".encode(), output=f"{n + 7}".encode()) for n in range(5)]
    assertions = [f"assert add({n}, 7) == {n + 7}" for n in range(5)]
    file = "".join(f"def test_{n}():\n    {line}\n" for n, line in enumerate(assertions))
    script = tiny_tasks(10)[0]
    suites = {
        "function call": Suite(tests=calls, function="add", preamble=True),
        "assertion": Suite(
            tests=[Case(input=line.encode()) for line in assertions],
            harness=Harness(runner="Statements", names=["add"]),
        ),
        "pytest function": Suite(
            tests=[Case(input=f"test_{n}".encode()) for n in range(5)],
            harness=Harness(runner="Pytest", names=["add"], setup=file.encode(), together=True),
        ),
    }
    tasks = {"standard input": script} | {name: Task(add, suite, True) for name, suite in suites.items()}
    print("| Test | CPU milliseconds |\n| --- | --- |")
    for name, task in tasks.items():
        router.grade([task] * 2 * flags.workers)
        rounds = [cpu_per_test(router, router.grade, [task] * 20) for _ in range(flags.rounds)]
        print(f"| {name} | {1000 * statistics.median(rounds):.1f} |", flush=True)


def memory(router: Router, flags: argparse.Namespace) -> None:
    print("| Tests | Resident MiB, router and zygotes | Tests per second |\n| --- | --- | --- |")
    tasks = tiny_tasks(flags.tests // 10)
    for tenth in range(1, 11):
        began = time.monotonic()
        if not all(router.grade(tasks)):
            sys.exit("The router failed a correct program.")
        rate = len(tasks) * 10 / (time.monotonic() - began)
        print(f"| {tenth * len(tasks) * 10} | {router.resident_mib():.1f} | {rate:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "forms", "memory"])
    parser.add_argument("--programs", type=Path, help="graded programs, for speed")
    parser.add_argument("--rounds", type=int, default=3, help="for speed and forms")
    parser.add_argument("--tests", type=int, default=100_000, help="for memory")
    parser.add_argument("--workers", type=int, default=2)
    flags = parser.parse_args()
    print(f"Python {platform.python_version()}, Linux {platform.release()}, {os.cpu_count()} cores\n")
    with contextlib.closing(Router(flags.workers)) as router:
        router.grade(warm_up_tasks())
        {"speed": speed, "forms": forms, "memory": memory}[flags.measure](router, flags)


if __name__ == "__main__":
    main()
