"""What works in a session, and its limits. Whatever a command does to itself is a result."""

import errno
import os
import shutil
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.sessions import MAX_FILE_BYTES, MAX_OUTPUT_BYTES
from grpo_sandbox.jail.session.disk import Disk
from grpo_sandbox.jail.session.folder import Folder
from grpo_sandbox.jail.session.messages import MAX_ENTRIES, Request
from grpo_sandbox.jail.session.meter import SAMPLE_SECONDS, Meter
from grpo_sandbox.jail.session.processes import Processes
from grpo_trainer.sessions import Result
from support.router import running_router, wait_until
from support.sessions import DISK_MIB, MEMORY_MIB, SMALL, session_at, traces_of

RESTARTED = "[The Python interpreter was restarted, and its variables are lost.]\n"


@pytest.fixture(scope="module")
def router():
    with running_router(*SMALL) as router:
        yield router


@pytest.fixture
def session(router):
    """Each test also shows that its session is still of use."""
    with session_at(router) as session:
        yield session
        assert session.run("echo a | cat") == Result("a\n", 0, False, False)


def test_shell_work(session):
    session.write("src/tool.py", "import sys\nprint(sys.stdin.read().upper(), end='')\n")
    script = """
        set -e
        mkdir -p a/b && printf 'one\\ntwo\\n' > a/b/f && sed -i s/one/uno/ a/b/f
        cp -a a c && tar cf t.tar c && rm -r c && tar xf t.tar && mv c/b/f g
        grep -h uno g | python -S src/tool.py
        printf '#!/bin/sh\\necho ran >&2' > s && chmod +x s && ./s
        cat <(echo substituted) > "$(mktemp)" && cat "$TMPDIR"/*
        timeout 0.01 sleep 9 || exit 7
    """
    assert session.run(script) == Result("UNO\nran\nsubstituted\n", 7, False, False)
    assert session.read("g") == b"uno\ntwo\n"


def test_pipelines_of_a_shell_that_does_not_expect_an_interrupted_fork(session):
    result = session.run("sh -c 'for i in $(seq 60); do true | true | true | true; done'")
    assert (result.output, result.exit_code) == ("", 0)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_and_pytest(session):
    session.write("test_it.py", "def test_it(tmp_path):\n    (tmp_path / 'a').touch()\n")
    result = session.run(
        "git init -q && git add . && git commit -qm first && git log --format=%s && pytest -q"
    )
    assert (result.exit_code, result.output.split()[0], "1 passed" in result.output) == (0, "first", True)


def test_cells_keep_their_state_and_print_a_last_value(session):
    assert session.python("x = 20\nx + 1\nNone") == Result("", 0, False, False)
    assert (
        session.python("import sys; print('a'); print('b', file=sys.stderr); str(x)").output == "a\nb\n'20'\n"
    )
    assert session.python("exit(3)").exit_code == 3
    session.write("mine.py", "y = 2")
    assert session.python("import mine; x + mine.y").output == "22\n"
    assert session.python(f"len('{'x' * 900_000}')").output == "900000\n"


def test_tracebacks_show_only_the_cells(session):
    session.python("def f():\n    raise KeyError(1)")
    assert session.python("f()") == Result(
        'Traceback (most recent call last):\n  File "<cell 2>", line 1, in <module>\n    f()\n'
        '  File "<cell 1>", line 2, in f\n    raise KeyError(1)\nKeyError: 1\n',
        *(1, False, False),
    )
    assert session.python("def (").output.startswith('  File "<cell 3>", line 1\n')


@pytest.mark.parametrize(
    ("cell", "exit_code", "note"),
    [
        ("while True: pass", None, "time limit of 0.3 s"),
        ("import os, time; os.close(3); time.sleep(99)", None, "time limit of 0.3 s"),
        ("import os; os._exit(4)", 4, ""),
        ("import os; os.kill(0, 9)", 137, "signal 9"),
    ],
)
def test_a_time_out_or_a_crash_restarts_the_interpreter_and_says_so(session, cell, exit_code, note):
    session.python("x = 1")
    result = session.python(f"print('so far')\n{cell}", timeout_seconds=0.3 if exit_code is None else 30)
    assert (result.exit_code, result.is_timed_out) == (exit_code, exit_code is None)
    assert result.output.startswith("so far\n")
    assert result.output.endswith(RESTARTED)
    assert note in result.output
    assert session.python("'x' in dir()").output == "False\n"


def test_a_shells_time_out_ends_all_but_the_interpreter(session):
    session.python("x = 1")
    result = session.run("setsid sleep 99 & echo $!; sleep 99", timeout_seconds=0.3)
    assert result.is_timed_out
    assert not psutil.pid_exists(int(result.output.split()[0]))
    assert session.python("x").output == "1\n"


def test_background_processes_run_only_during_calls(session):
    pid = int(session.run("while :; do echo >> ticks; sleep 0.01; done & echo $!").output)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    result = session.run(f"rm -f ticks; until [ -s ticks ]; do sleep 0.01; done; kill {pid}")
    assert result.exit_code == 0


def test_of_long_output_the_start_and_the_end_are_kept(session):
    result = session.run("echo first; head -c 3000000 /dev/zero; echo last")
    left_out = 3_000_011 - MAX_OUTPUT_BYTES
    assert (result.is_cut, result.exit_code) == (True, 0)
    assert result.output.replace("\0", "") == f"first\n\n[{left_out} bytes are left out]\nlast\n"


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        # It is bounded, so that it is harmless if the limit fails.
        ("for i in $(seq 200); do sleep 20 & done; wait", "64 processes"),
        ("b() { [ $1 = 8 ] && sleep 20 || { b $(($1+1)) & b $(($1+1)) & wait; }; }; b 0", "64 processes"),
        (
            "for i in 1 2 3; do "
            f"python -S -c 'import time; b = b\"x\" * ({MEMORY_MIB} << 19); time.sleep(20)'"
            " & done; wait",
            f"{MEMORY_MIB} MiB of memory",
        ),
        (f"head -c {2 * DISK_MIB}M /dev/zero > big", f"keep {DISK_MIB} MiB"),
        ("for i in 1 2 3 4 5 6; do head -c 1M /dev/zero > $i; done", f"keep {DISK_MIB} MiB"),
        ("exec 5>a 6>b; rm a b; head -c 3M /dev/zero | tee /dev/fd/5 >&6; sleep 20", f"keep {DISK_MIB} MiB"),
        (
            "python -S -c 'import os; os.mkdir(\"d\", 0o300)'; head -c 3M /dev/zero | tee d/a > d/b",
            f"keep {DISK_MIB} MiB",
        ),
        ('python -S -c \'import os\nfor _ in range(3000): os.mkdir("d"); os.chdir("d")\'', "64 deep"),
        pytest.param(f"seq {MAX_ENTRIES + 99} | xargs touch", f"{MAX_ENTRIES} files", marks=pytest.mark.slow),
    ],
)
def test_a_limit_stops_the_command_and_spares_older_files(session, command, limit):
    session.write("old", b"x" * 100_000)
    # Files get their times from a coarse clock.
    time.sleep(0.03)
    result = session.run(command)
    assert (result.exit_code, result.is_timed_out) == (None, False)
    assert limit in result.output
    assert len(session.read("old")) == 100_000
    files = [file for file in Path(session.run("pwd").output.strip()).rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) <= DISK_MIB << 20


def test_forks_that_share_their_memory_count_once(session):
    cell = f"""
import os, time
block = b"x" * ({MEMORY_MIB} << 19)
children = [os.fork() or (time.sleep(0.3), os._exit(0)) for _ in range(4)]
[os.waitpid(child, 0)[1] for child in children]
"""
    assert session.python(cell).output == "[0, 0, 0, 0]\n"


@pytest.mark.parametrize(
    "command",
    [
        "a\0b",
        "echo " + "x" * 200_000,
        "x" * 2_000_000,
        "\ud800",
        "kill -9 0",
        "chmod 0 . $TMPDIR; rmdir $PWD",
    ],
    ids=["nul", "long", "longer", "surrogate", "kills-itself", "removes-its-folder"],
)
def test_a_senseless_command_is_a_result(session, command):
    result = session.run(command)
    assert result.exit_code != 0
    assert result.output


def test_what_cannot_be_moved_raises_as_open_would(session):
    session.run("mkdir d; mkfifo pipe; ln -s loop loop; echo > f; ln -s d/in link; echo in > d/in")
    assert session.read("link") == b"in\n"
    codes = {"d": "EISDIR", "pipe": "EINVAL", "loop": "ELOOP", "f/x": "ENOTDIR", "a\0": "EINVAL"}
    for path, code in (codes | {"x" * 300: "ENAMETOOLONG", "x/" * 3000: "ENAMETOOLONG"}).items():
        for move in (session.read, lambda path: session.write(path, "")):
            with pytest.raises(OSError, match="Errno") as error:
                move(path)
            assert (errno.errorcode[error.value.errno], error.value.filename) == (code, path)
    with pytest.raises(FileNotFoundError):
        session.read("none")
    with pytest.raises(OSError, match="at most 16 MiB"):
        session.write("big", bytes(MAX_FILE_BYTES + 1))


def test_writes_count_towards_the_disk(session):
    session.write("a", bytes(3 << 20))
    session.write("a", bytes(3 << 20))
    with pytest.raises(OSError, match="quota"):
        session.write("b", bytes(3 << 20))
    assert session.run("ls").output == "a\n"


def test_any_path_and_content_come_back_or_raise_an_os_error(session):
    parts = st.sampled_from(["a", "b", ".", "..", "", "é", " ", "\ud800", "\n", "-x"])
    base = Path(session.run("pwd").output.strip()).parent

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(parts, max_size=4).filter(lambda parts: parts.count("..") < 2), st.binary(max_size=50))
    def check(parts, content):
        path = "/".join([".", *parts])
        try:
            session.write(path, content)
        except OSError:
            return
        assert session.read(path) == content

    check()
    assert sorted(entry.name for entry in base.iterdir()) == ["tmp", "work"]


def test_nothing_outlives_a_session(router):
    with session_at(router) as session:
        remain = traces_of(session)
        session.run('python -S -c \'import os; os.mkdir("closed", 0o300); open("closed/f", "w")\'')
    assert not remain()


def test_commands_are_nicer_than_the_router(session):
    assert int(session.run("nice").output) == min(os.nice(0) + 7, 19)


def test_a_child_that_has_not_yet_left_its_parents_memory_does_not_double_it(session):
    # A long search for the program keeps each child between vfork and exec.
    cell = f"""
import subprocess
block = b"x" * ({MEMORY_MIB} << 19)
path = "/usr/lib/none:" * 8000 + "/usr/bin:/bin"
sum(subprocess.run(["true"], env={{"PATH": path}}).returncode for _ in range(30))
"""
    assert session.python(cell).output == "0\n"


@pytest.mark.parametrize(("is_keeper_awaited", "exceeded"), [(True, None), (False, "time")])
def test_waiting_for_the_keeper_is_not_sleep(tmp_path, is_keeper_awaited, exceeded):
    request = Request("Shell", b"", seconds=SAMPLE_SECONDS / 2)
    meter = Meter(Processes(), Disk(Folder(str(tmp_path)), 1 << 20), 1 << 40, request)
    time.sleep(SAMPLE_SECONDS)
    assert meter.sample(lambda: is_keeper_awaited) == exceeded


def test_an_idle_keeper_holds_no_file(session):
    keeper = psutil.Process(int(session.run("echo $PPID").output))
    before = keeper.memory_info().rss
    with pytest.raises(OSError, match="quota"):
        session.write("big", bytes(MAX_FILE_BYTES))
    wait_until(lambda: keeper.memory_info().rss - before < MAX_FILE_BYTES // 2)
