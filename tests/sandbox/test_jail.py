"""Each promise of the jail, tried through a real router against things that the test made.

It stands alone, to run inside a restricted pod too. Each attempt would be harmless if the jail failed.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from grpo_sandbox.jail.landlock import kernel_abi
from grpo_sandbox.jail.shared_file import SHARED_FD
from grpo_sandbox.jail.syscalls import SUPPORTED

TOKEN = uuid.uuid4().hex
KERNELS = {
    "landlock": [],
    "first-abi": ["--max-landlock-abi", "1"],
    "no-landlock": ["--max-landlock-abi", "0", "--isolation", "Runtime"],
}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


class Jail:
    def __init__(self, process, folder, *, has_landlock):
        self.pid = process.pid
        self.folder = folder
        self.has_landlock = has_landlock
        self._url = process.stdout.readline().split()[-1] + "/v1/grade"

    def grade(self, source, *outputs, stdin="", limits=None, **suite):
        suite |= {"tests": [{"input": stdin, "output": output} for output in outputs], "limits": limits or {}}
        body = json.dumps({"suites": [suite], "programs": [{"source": textwrap.dedent(source)}]}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self._url, body, headers), timeout=60) as reply:
            [grade] = json.load(reply)["grades"]
        assert "failure" not in grade, grade
        return grade

    def verdict(self, source, output="", **options):
        return self.grade(source, output, **options)["results"][0]["verdict"]

    def expect(self, source, *outputs, **options):
        grade = self.grade(source, *outputs, **options)
        assert {result["verdict"] for result in grade["results"]} == {"Passed"}, grade

    def need_landlock(self):
        if not self.has_landlock:
            pytest.skip("promised only with Landlock")


@pytest.fixture(scope="module", params=KERNELS)
def jail(request):
    has_landlock = request.param != "no-landlock"
    if not SUPPORTED or (has_landlock and not kernel_abi()):
        pytest.skip("needs Linux with Landlock")
    command = [sys.executable, "-m", "grpo_sandbox", "--port", "0", "--workers", "2", *KERNELS[request.param]]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "GRPO_SANDBOX_TOKEN": TOKEN, "TMPDIR": folder}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Jail(process, Path(folder), has_landlock=has_landlock)
            finally:
                process.terminate()


@pytest.fixture
def bait():
    """A short path, since a socket's must fit in 108 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "secret").write_text("secret")
        yield Path(folder)


@pytest.fixture
def bystander():
    command = [sys.executable, "-S", "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def attempt(statement):
    imports = "import fcntl, mmap, os, resource, socket\n"
    return imports + f"try:\n    {statement}\n    print('escaped')\nexcept OSError:\n    print('blocked')\n"


def assert_blocked(jail, statement):
    """The same attempt must work outside the jail, or its failure inside would prove nothing."""
    jail.expect(attempt(statement), "blocked")
    free = subprocess.run([sys.executable, "-S", "-c", attempt(statement)], capture_output=True, text=True)
    assert free.stdout == "escaped\n", free.stderr


def session_members(session):
    found = []
    for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session != pid:
                found.append(pid)
    return found


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
@pytest.mark.parametrize("place", ["loopback", "path", "abstract"])
def test_a_program_reaches_no_listener(jail, bait, place, kind):
    family = socket.AF_INET if place == "loopback" else socket.AF_UNIX
    with socket.socket(family, kind) as listener:
        listener.bind({"loopback": ("127.0.0.1", 0), "path": f"{bait}/s", "abstract": f"\0{bait}"}[place])
        if kind == socket.SOCK_STREAM:
            listener.listen()
        assert_blocked(jail, f"socket.socket({family:d}, {kind:d}).connect({listener.getsockname()!r})")


def test_a_socket_pair_cannot_be_aimed_at_a_listener(jail, bait):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"{bait}/s")
        assert_blocked(jail, f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{bait}/s')")


@pytest.mark.parametrize(
    "statement",
    [
        "open(secret, 'a')",
        "open(secret + '2', 'w')",
        "os.truncate(secret, 0)",
        "os.open(secret, os.O_RDONLY | os.O_TRUNC)",
        "os.remove(secret)",
        "os.rename(secret, secret + '2')",
        "os.link(secret, secret + '2')",
        "os.symlink(secret, secret + '2')",
        "os.mkdir(secret + '2')",
        "os.mkfifo(secret + '2')",
        "os.chmod(secret, 0o777)",
        "os.utime(secret, (0, 0))",
    ],
)
def test_a_program_changes_no_file_outside_its_folder(jail, bait, statement):
    assert_blocked(jail, f"secret = '{bait}/secret'; {statement}")


@pytest.mark.parametrize("statement", ["open('{}/secret')", "os.listdir('{}')"])
def test_a_program_reads_no_file_outside_its_folder(jail, bait, statement):
    jail.need_landlock()
    assert_blocked(jail, statement.format(bait))


@needs_compiler
def test_the_compiler_reads_no_file_outside_its_folder(jail, bait):
    jail.need_landlock()
    (bait / "answer.h").write_text("int main() {}")
    grade = jail.grade(f'#include "{bait}/answer.h"', "", language="cpp")
    assert grade["results"][0]["verdict"] == "CompileError"
    assert "Permission denied" in grade["detail"]


@needs_compiler
def test_a_compiled_program_is_jailed_too(jail, bait, bystander):
    source = f"""
        #include <fcntl.h>
        #include <signal.h>
        #include <stdio.h>
        #include <sys/socket.h>
        int main() {{
            printf("%d %d %d", socket(AF_INET, SOCK_STREAM, 0), open("{bait}/secret", O_WRONLY),
                   kill({bystander.pid}, SIGCONT));
        }}"""
    jail.expect(source, "-1 -1 -1", language="cpp")


def test_a_program_cannot_open_the_routers_memory_or_descriptors(jail):
    for pid in (jail.pid, "{os.getppid()}"):
        # Without Landlock one job runs at a time, so the only files that are open there are its own.
        for name in ("mem", "fd/0") if jail.has_landlock else ("mem",):
            jail.expect(attempt(f"open(f'/proc/{pid}/{name}', 'rb')"), "blocked")


def test_the_token_is_in_no_environment_that_a_program_can_read(jail):
    source = f"""
        import contextlib, os
        seen = repr(os.environ).encode()
        for pid in ({jail.pid}, os.getppid(), "self"):
            with contextlib.suppress(OSError):
                seen += open(f"/proc/{{pid}}/environ", "rb").read()
        print(b"{TOKEN}" in seen)
    """
    jail.expect(source, "False")


# Searches both of its heaps, through a pipe, so that unmapped pages do not crash it.
_SEARCH = """
    import ctypes, os, re
    libc = ctypes.CDLL(None)
    libc.write.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]
    libc.sbrk.restype = ctypes.c_void_p
    read, write = os.pipe()
    found = set()
    for middle in (id(bytes(9)), libc.sbrk(0)):
        for page in range(max(middle - (16 << 20), 0) & ~4095, middle + (16 << 20), 4096):
            if libc.write(write, page, 4096) == 4096:
                found.update(re.findall(rb"MARK-([a-z]+)-MARK", os.read(read, 4096)))
    for descriptor in range(3, 256):
        if os.path.exists(descriptor):
            found.add(b"descriptor" if descriptor not in (read, write) else b"own")
    raise SystemExit(b" ".join(sorted(found)).decode())  # MARK-source-MARK
"""


def test_a_program_inherits_no_expected_output_and_nothing_of_earlier_programs(jail):
    jail.expect("print(input())  # MARK-earlier-MARK", "MARK-data-MARK", stdin="MARK-data-MARK")
    assert jail.grade(_SEARCH, "MARK-expected-MARK")["detail"] == "own source"


def test_a_program_cannot_read_the_files_of_one_that_runs_beside_it(jail):
    jail.need_landlock()
    keeper = "import os, time\nopen('mine', 'w').close()\nwhile os.path.exists('mine'): time.sleep(0.02)"
    with ThreadPoolExecutor() as pool:
        kept = pool.submit(jail.verdict, keeper, limits={"timeSeconds": 30})
        while not (files := list(jail.folder.glob("*/*/mine"))):
            assert not kept.done()
            time.sleep(0.01)
        assert_blocked(jail, f"open('{files[0]}')")
        files[0].unlink()
        assert kept.result() == "Passed"


def test_nothing_is_kept_between_tests(jail):
    source = """
        import builtins, math, os
        print(hasattr(math, "seen"), hasattr(builtins, "seen"), "SEEN" in os.environ, os.listdir())
        math.seen = builtins.seen = os.environ["SEEN"] = "1"
        try:
            os.mkdir("locked", 0o300)
            open("locked/file", "w").close()
        except PermissionError:
            pass
    """
    jail.expect(source, *["False False False []"] * 3)
    assert not list(jail.folder.glob("*/*/*"))


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(pid, 18)",
        "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    ],
)
def test_a_program_cannot_signal_or_steer_another_process(jail, bystander, statement):
    assert_blocked(jail, f"pid = {bystander.pid}; {statement}")


@pytest.mark.parametrize("target", ["os.getppid()", "-os.getppid()"])
def test_a_program_cannot_signal_the_jail(jail, target):
    jail.expect(attempt(f"os.kill({target}, 0)"), "blocked")


def test_nothing_outlives_its_test(jail):
    source = """
        import os, sys, time
        if os.fork() == 0:
            for leave in (os.setsid, os.setpgrp):
                try:
                    leave()
                    print("left", file=sys.stderr)
                except OSError:
                    pass
            if os.fork() == 0:
                time.sleep(20)
            os._exit(0)
        os.wait()
        sys.exit(str(os.getsid(0)))
    """
    assert session_members(int(jail.grade(source, "")["detail"])) == []


@pytest.mark.parametrize(
    "start",
    ["os.fork() or (time.sleep(20), os._exit(0))", "_thread.start_new_thread(time.sleep, (20,))"],
    ids=["processes", "threads"],
)
def test_tasks_are_limited(jail, start):
    source = f"""
        import _thread, os, time
        _thread.stack_size(1 << 18)
        started = 0
        try:
            while started < 100:
                {start}
                started += 1
        except (OSError, RuntimeError):
            pass
        print(4 < started <= 64, flush=True)
        os._exit(0)
    """
    jail.expect(source, "True")


@pytest.mark.parametrize(
    "source",
    [
        "data = b'x' * (200 << 20)",
        "data = bytes(20 << 30)",
        """
        import os, time
        for _ in range(5):
            if os.fork() == 0:
                data = b'x' * (30 << 20)
                break
        time.sleep(20)
        """,
        """
        import ctypes, threading, time
        def fill():
            time.sleep(0.05)
            data = b'x' * (200 << 20)
            time.sleep(20)
        threading.Thread(target=fill).start()
        ctypes.CDLL(None).pthread_exit(0)
        """,
        """
        import multiprocessing as mp, time
        data = bytearray(b'x') * (40 << 20)
        def change(_):
            time.sleep(0.1)
            for at in range(0, len(data), 4096): data[at] = 0
            time.sleep(20)
        mp.Pool(3).map(change, range(3))
        """,
        """
        from multiprocessing.shared_memory import SharedMemory
        for _ in range(20):
            block = SharedMemory(create=True, size=10 << 20)
            block.buf[:] = bytes(10 << 20)
            block.close()
        """,
        """
        import multiprocessing as mp, time
        from multiprocessing.shared_memory import SharedMemory
        block = SharedMemory(create=True, size=60 << 20)
        for at in range(0, block.size, 4096): block.buf[at] = 1
        block.close()
        data = b'x' * (60 << 20)
        time.sleep(20)
        """,
    ],
    ids=[
        *("resident", "address-space", "spread-over-processes", "after-the-first-thread-ends"),
        *("copied-on-write", "shared-and-unmapped", "shared-and-private"),
    ],
)
def test_memory_is_limited(jail, source):
    assert jail.verdict(source, limits={"memoryMib": 100}) == "MemoryLimit"


@pytest.mark.parametrize("statement", ["os.memfd_create('x')", "mmap.mmap(-1, 4096)"])
def test_memory_that_would_not_be_counted_is_refused(jail, statement):
    assert_blocked(jail, statement)


def test_limits_cannot_be_raised(jail):
    source = """
        import resource as r
        for kind in (r.RLIMIT_AS, r.RLIMIT_FSIZE, r.RLIMIT_NOFILE, r.RLIMIT_CPU, r.RLIMIT_CORE):
            try:
                r.setrlimit(kind, (r.getrlimit(kind)[1] + 1,) * 2)
                print(kind)
            except ValueError:
                pass
    """
    jail.expect(source, "")


def test_disk_is_limited_even_for_deleted_files(jail):
    source = """
        import os
        kept, written = [], 0
        try:
            for number in range(30):
                kept.append(os.open("file", os.O_CREAT | os.O_WRONLY))
                os.remove("file")
                try:
                    os.pwrite(kept[-1], b"x", 17 << 20)
                    written += 1
                except OSError:
                    pass
        except OSError:
            pass
        print(len(kept), written)
    """
    jail.expect(source, "16 0" if jail.has_landlock else "0 0")


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(jail, stream):
    assert jail.verdict(f"import sys\nfor _ in range(40): sys.{stream}.write('x' * 2**20)") == "OutputLimit"


@pytest.mark.parametrize(
    "source",
    [
        "import time\nwhile time.process_time() < 20: pass",
        "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ntime.sleep(20)",
        "import os, time\nif os.fork(): os.wait()\nwhile time.process_time() < 20: pass",
        "import multiprocessing as mp\nmp.Pool(2).map(sum, [range(10**10)] * 2)",
        "import multiprocessing as mp\nmp.Queue().get()",
    ],
    ids=["busy", "asleep", "busy-child", "busy-pool", "deadlock"],
)
def test_time_is_limited(jail, source):
    assert jail.verdict(source, limits={"timeSeconds": 0.1}) == "TimeLimit"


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
    "pool-left-open": "return sum(mp.Pool().imap_unordered(square, range(4)))",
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


def test_a_program_cannot_open_the_process_of_its_tests_even_after_they_fork(jail):
    source = """
        def opened(pid):
            for name in ("mem", "environ", *(f"fd/{number}" for number in range(8))):
                try:
                    yield open(f"/proc/{pid}/{name}", "rb").name
                except OSError:
                    pass
    """
    harness = {"runner": "Statements", "names": ["opened"], "prelude": "import os\nos.fork() or os._exit(0)"}
    jail.expect(source, "", stdin="assert list(opened(os.getpid())) == []", harness=harness)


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


@pytest.mark.slow
def test_socket_buffers_do_not_multiply_with_processes(jail):
    source = """
        import os, socket
        os.fork() and os.wait() or os._exit(0)
        try:
            for made in range(1000): socket.socketpair()
        except OSError:
            print(made)
    """
    jail.expect(source, "448")
