"""A program in the jail reaches nothing outside it, and leaves nothing behind."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox.jail.harness import TOKEN, assert_blocked, attempt

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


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
