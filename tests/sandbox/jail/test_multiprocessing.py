"""`multiprocessing` works in the jail, and its shared memory belongs to one test."""

import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from grpo_sandbox.jail.shared_file import SHARED_FD
from sandbox.jail.harness import attempt

_WORK = """
import concurrent.futures as futures, multiprocessing as mp, os, sys, time
def square(n): return n * n
def feed(queue, n): queue.put(n * n)
def count(value, lock):
    for _ in range(50):
        with lock: value.value += 1
def note(shared, n): shared[n] = n * n
def meet(barrier, event): barrier.wait() or event.set()
def reply(connection): connection.send(14)
def add_up(connection, value):
    try:
        while True: value.value += connection.recv()
    except EOFError: pass
def run(target, *args, copies=1, context=mp):
    started = [context.Process(target=target, args=args) for _ in range(copies)]
    for process in started: process.start()
    for process in started: process.join()
    assert not any(process.exitcode for process in started)
"""
# Each is the body of a `main` that returns 14.
PARALLEL = {
    "pool": "with mp.Pool(2) as pool: return sum(pool.map(square, range(4)))",
    # CPython can deadlock on a pool that only its iterator refers to.
    "pool-left-open": "global pool\npool = mp.Pool()\nreturn sum(pool.imap_unordered(square, range(4)))",
    "huge-pool": "with mp.Pool(processes=200) as pool: return sum(pool.map(square, range(4)))",
    "renewed-workers": "return sum(mp.Pool(2, maxtasksperchild=1).map(square, range(4), 1))",
    "thread-pool": "import multiprocessing.pool as p\nreturn sum(p.ThreadPool(100).map(square, range(4)))",
    "executor": "with futures.ProcessPoolExecutor() as pool: return sum(pool.map(square, range(4)))",
    "renewed-executor": """
        return sum(futures.ProcessPoolExecutor(2, max_tasks_per_child=2).map(square, [1, 2, 3]))
    """,
    "spawn": "mp.set_start_method('spawn')\nwith mp.Pool(2) as pool: return sum(pool.map(square, range(4)))",
    "forkserver": """
        with futures.ProcessPoolExecutor(3, mp.get_context("forkserver")) as pool:
            return sum(pool.map(square, range(4)))
    """,
    "queues": """
        queues = [mp.Queue(), mp.SimpleQueue(), mp.JoinableQueue()]
        for n, queue in enumerate(queues, 1): run(feed, queue, n)
        total = sum(queue.get() for queue in queues)
        queues[2].task_done()
        queues[2].join()
        return total
    """,
    "locks": """
        value = mp.Value("i", 14 - 4 * 3 * 50, lock=False)
        for lock in (mp.Lock(), mp.RLock(), mp.BoundedSemaphore(), mp.Condition()):
            run(count, value, lock, copies=3)
        return value.value
    """,
    "barrier-of-forty": """
        barrier, event = mp.Barrier(40), mp.Event()
        run(meet, barrier, event, copies=40)
        return 14 * event.wait(0)
    """,
    "array": (
        "array = mp.Array('q', 3_000_000)\nfor n in range(4): run(note, array, n)\nreturn sum(array[:4])"
    ),
    "pipe-until-its-end": """
        ours, theirs = mp.Pipe()
        value = mp.Value("i")
        process = mp.get_context("spawn").Process(target=add_up, args=(theirs, value))
        process.start()
        for n in range(4): ours.send(n * n)
        ours.close()
        process.join()
        return value.value
    """,
    "pipe-sent-to-a-worker": """
        ours, theirs = mp.Pipe()
        with futures.ProcessPoolExecutor(1, mp.get_context("fork")) as pool:
            pool.submit(reply, theirs).result()
        return ours.recv()
    """,
    "terminate": """
        process = mp.Process(target=time.sleep, args=(60,))
        process.start()
        process.terminate()
        process.join()
        return 14
    """,
    "manager": """
        with mp.Pool(3) as pool, mp.Manager() as manager:
            shared, big = manager.dict(), manager.list(["x" * 100_000])
            pool.starmap(note, [(shared, n % 4) for n in range(12)], 1)
            value = manager.Value("i", 0)
            run(count, value, manager.Lock(), copies=2)
            assert value.value == 100 and big[0] == "x" * 100_000
            return sum(shared.values())
    """,
    "manager-left-open": """
        queue = mp.Manager().Queue()
        mp.Pool(2).apply(feed, (queue, 3))
        return queue.get() + 5
    """,
    "shared-memory": """
        from multiprocessing.managers import SharedMemoryManager
        with mp.Pool(2) as pool, SharedMemoryManager() as manager:
            shared = manager.ShareableList([0] * 4)
            pool.starmap(note, [(shared, n) for n in range(4)])
            return sum(shared)
    """,
}


def parallel_program(name):
    body = textwrap.indent(textwrap.dedent(PARALLEL[name]), "    ")
    return f"{_WORK}def main():\n{body}\nif __name__ == '__main__':\n    print(main())\n"


_COMMON = ("pool", "executor", "queues")


@pytest.mark.parametrize(
    "name", [name if name in _COMMON else pytest.param(name, marks=pytest.mark.slow) for name in PARALLEL]
)
def test_multiprocessing_works(jail, name):
    jail.expect(parallel_program(name), "14", limits={"memoryMib": 200})


@pytest.mark.slow
def test_multiprocessing_works_in_a_function(jail):
    jail.expect(parallel_program("forkserver"), "14", stdin="[]", function="main", preamble=True)


@pytest.mark.slow
def test_a_pytest_file_tests_a_program_that_uses_a_pool(jail):
    harness = {"runner": "Pytest", "names": ["main"], "setup": "def test_it(): assert main() == 14"}
    jail.expect(parallel_program("pool"), "", stdin="test_it", harness=harness)


@pytest.mark.slow
def test_processes_that_print_at_once_lose_nothing(jail):
    source = f"{_WORK}run(lambda: [os.write(1, b'line\\n') for _ in range(5000)], copies=4)"
    jail.expect(source, "line\n" * 20_000)


@pytest.mark.parametrize(
    "source",
    [
        "data = b'x' * (60 << 20)\nwith mp.Pool(6) as pool: pool.map(time.sleep, [0.1] * 6)",
        """
data = memoryview(mp.RawArray('b', 60 << 20)).cast('B')
run(lambda: (sum(data[::4096]), time.sleep(0.1)), copies=3)
""",
        "for _ in range(5): mp.RawArray('b', 40 << 20)",
        """
from multiprocessing.shared_memory import SharedMemory
for _ in range(8):
    block = SharedMemory(create=True, size=20 << 20)
    block.buf[:] = bytes(20 << 20)
    block.close()
    block.unlink()
""",
    ],
    ids=["forked", "shared", "dropped-arrays", "unlinked-blocks"],
)
@pytest.mark.slow
def test_memory_counts_once_and_only_while_it_is_held(jail, source):
    jail.expect(_WORK + source, "", limits={"memoryMib": 128})


_CLAIM = """
    import os, time
    from multiprocessing.shared_memory import SharedMemory
    block = SharedMemory("claimed", create=True, size=4)
    print(bytes(block.buf).hex())
    block.buf[:] = b"mine"
"""


def test_shared_memory_is_not_kept_between_tests(jail):
    jail.expect(_CLAIM, *["00000000"] * 3)
    assert not Path("/dev/shm/claimed").exists()


@pytest.mark.slow
def test_shared_memory_is_closed_to_a_program_that_runs_beside_it(jail):
    jail.need_landlock()
    keeper = (
        _CLAIM
        + """
    open(name := f"pid-{os.getpid()}", "w").close()
    while os.path.exists(name): time.sleep(0.02)
    """
    )
    with ThreadPoolExecutor() as pool:
        kept = pool.submit(jail.verdict, keeper, "00000000", limits={"timeSeconds": 30})
        while not (files := list(jail.folder.glob("*/*/pid-*"))):
            assert not kept.done()
            time.sleep(0.01)
        jail.expect(_CLAIM, "00000000")
        for name in ("mem", f"fd/{SHARED_FD}"):
            jail.expect(attempt(f"open('/proc/{files[0].name[4:]}/{name}', 'rb')"), "blocked")
        files[0].unlink()
        assert kept.result() == "Passed"
