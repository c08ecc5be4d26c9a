"""Measures the built-in provider's sessions, through a real router and the client.

python benchmarks/sessions.py speed     # opening and calls, beside a fresh subprocess
python benchmarks/sessions.py crowd     # 256 at once, each with an interpreter
python benchmarks/sessions.py leaks     # what the router holds after 100 sessions, and after 10,000
"""

import argparse
import asyncio
import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from grpo_api.contract import Env
from grpo_api.grading import MIB
from grpo_trainer.sessions import open_session

PLACES = 4


class Router:
    def __init__(self, pid: int, folder: Path) -> None:
        self._process, self._folder = psutil.Process(pid), folder

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def holdings(self) -> str:
        """Needs root, since the router and its keepers hide their memory and descriptors."""
        family = self._family()
        memory = sum(process.memory_full_info().pss for process in family) / MIB
        # The share of libraries changes with whatever else runs on the machine.
        own = sum(each.anonymous for process in family for each in process.memory_maps()) / MIB
        descriptors = sum(process.num_fds() for process in family)
        files = sum(1 for _ in self._folder.rglob("*"))
        counts = f"{len(family)} processes, {descriptors} descriptors, {files} files"
        return f"{counts}, {memory:.1f} MiB, or {own:.2f} without shared libraries"

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self._family())


@contextlib.contextmanager
def running_router(places: int) -> Iterator[Router]:
    os.environ[Env.SANDBOX_TOKEN] = secrets.token_urlsafe()
    command = [sys.executable, "-m", "grpo_sandbox", "--port=0", "--workers=1", f"--sessions={places}"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, env={**os.environ, "TMPDIR": folder}, stdout=subprocess.PIPE) as process,
    ):
        try:
            assert process.stdout
            if not (line := process.stdout.readline().decode()):
                sys.exit("The router did not start.")
            os.environ[Env.SANDBOX_URL] = line.split()[-1]
            yield Router(process.pid, Path(folder))
        finally:
            process.terminate()


async def speed(_: Router, count: int) -> None:
    times = defaultdict[str, list[float]](list)

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        times[name].append(1000 * (time.perf_counter() - began))

    for _round in range(count):
        async with contextlib.AsyncExitStack() as stack:
            with timed("Open a session"):
                session = await stack.enter_async_context(open_session())
            with timed("A shell command"):
                await session.run("echo 1")
            with timed("The first cell"):
                await session.python("1 + 1")
            with timed("A later cell"):
                await session.python("1 + 1")
            with timed("Close"):
                await stack.aclose()
        with timed("Baseline: a fresh bash"):
            subprocess.run(["/bin/bash", "-c", "echo 1"], capture_output=True, check=True)
        with timed("Baseline: a fresh Python"):
            subprocess.run([sys.executable, "-c", "print(1 + 1)"], capture_output=True, check=True)
    for name, values in times.items():
        slow = statistics.quantiles(values, n=20)[-1]
        print(f"{name:26} median {statistics.median(values):6.1f} ms, 95th percentile {slow:6.1f} ms")


async def crowd(router: Router, count: int) -> None:
    print(f"With no session: {router.holdings()}")
    async with contextlib.AsyncExitStack() as stack:
        began = time.perf_counter()
        sessions = await asyncio.gather(*(stack.enter_async_context(open_session()) for _ in range(count)))
        print(f"Opened {count} in {time.perf_counter() - began:.1f} s: {router.holdings()}")
        await asyncio.gather(*(session.python(f"mine = {at}") for at, session in enumerate(sessions)))
        began = time.perf_counter()
        results = await asyncio.gather(*(session.python("mine") for session in sessions))
        assert [result.output for result in results] == [f"{at}\n" for at in range(count)]
        print(f"A cell in each took {time.perf_counter() - began:.1f} s in all: {router.holdings()}")
        await asyncio.sleep(5)
        before = router.cpu_seconds()
        await asyncio.sleep(10)
        print(f"Idle, they use {(router.cpu_seconds() - before) / 10:.1%} of a core")


async def leaks(router: Router, count: int) -> None:
    """Each session has a file. Every tenth leaves a process behind, and every fiftieth an interpreter."""

    async def play(numbers: Iterator[int]) -> None:
        for number in numbers:
            async with open_session() as session:
                await session.write("folder/file", "a")
                if number % 10 == 0:
                    assert (await session.run("sleep 99 &")).exit_code == 0
                if number % 50 == 0:
                    assert (await session.python("1")).output == "1\n"

    done = 0
    for target in (100, count // 2, count):
        numbers = iter(range(done, target))
        await asyncio.gather(*(play(numbers) for _ in range(PLACES)))
        done = max(done, target)
        await asyncio.sleep(0.5)
        print(f"After {done}: {router.holdings()}", flush=True)


def main() -> None:
    measures = {"speed": (speed, 200), "crowd": (crowd, 256), "leaks": (leaks, 10_000)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--sessions", type=int, help="how many, in place of the measure's own number")
    arguments = parser.parse_args()
    measure, count = measures[arguments.measure]
    count = arguments.sessions or count
    with running_router(count if measure is crowd else PLACES) as router:
        asyncio.run(measure(router, count))
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
