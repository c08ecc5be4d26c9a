"""What a session cannot reach. Every target is something that the test made."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.sessions import open_blocking_session
from sandbox.jail.harness import TOKEN, attempt


@contextlib.contextmanager
def opened(jail):
    jail.need_landlock()
    with open_blocking_session(url=jail.address, token=TOKEN, max_wait_seconds=0) as session:
        yield session


@pytest.fixture(scope="module")
def session(jail):
    with opened(jail) as session:
        yield session


def assert_blocked(session, statement):
    """The same attempt must work outside, or its failure inside would prove nothing."""
    assert session.python(attempt(statement)).output == "blocked\n", statement
    free = subprocess.run([sys.executable, "-S", "-c", attempt(statement)], capture_output=True, text=True)
    assert free.stdout == "escaped\n", free.stderr


def test_without_landlock_there_are_no_sessions(jail):
    if jail.has_landlock:
        pytest.skip("it has Landlock")
    refused = pytest.raises(RewardError, match="sessions need Landlock")
    with refused as error, open_blocking_session(url=jail.address, token=TOKEN):
        pass
    assert not isinstance(error.value, SandboxUnavailable)


def test_no_listener_is_reached(session, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name := f"\0grpo-test-{os.getpid()}")
        unix.listen()
        assert_blocked(session, f"socket.create_connection({tcp.getsockname()})")
        assert_blocked(session, f"socket.socket(socket.AF_UNIX).connect({name!r})")


def test_another_sessions_files_are_out_of_reach(jail, session):
    with opened(jail) as other:
        other.write("secret", "theirs")
        folder = other.run("pwd").output.strip()
        file = f"{folder}/secret"
        for statement in (
            f"open({file!r})",
            f"os.listdir({folder!r})",
            f"os.listdir({str(jail.folder)!r})",
            f"open({file!r}, 'a')",
            f"os.chmod({file!r}, 0o600)",
            f"os.chmod('secret', 0o600, dir_fd=os.open({folder!r}, os.O_PATH))",
            f"os.utime({file!r})",
            f"os.truncate({file!r}, 6)",
        ):
            assert_blocked(session, statement)
        assert session.run(f"ln {file} hard || mv {file} moved || rm {file}").exit_code == 1
        jail.expect(attempt(f"open({file!r})"), "blocked")
        assert other.read("secret") == b"theirs"


def test_other_processes_are_out_of_reach(jail, session):
    with opened(jail) as other:
        pid = int(other.python("import os; os.getpid()").output)
        assert_blocked(session, f"os.kill({pid}, 0)")
        assert_blocked(session, f"os.killpg({pid}, 0)")
        assert_blocked(session, f"os.readlink('/proc/{pid}/cwd')")
        assert_blocked(session, f"open('/proc/{pid}/environ')")
    assert_blocked(session, f"os.kill({jail.pid}, 0)")
    assert_blocked(session, f"open('/proc/{jail.pid}/cmdline')")
    for statement in (
        "os.kill(os.getppid(), 0)",
        "os.killpg(os.getppid(), 0)",
        "os.setpgid(0, os.getppid())",
    ):
        assert session.python(attempt(statement)).output == "blocked\n"


def test_a_command_inherits_no_token_and_no_descriptor(session):
    assert TOKEN not in session.run("env").output
    listing = "import os; print([n for n in range(1024) if os.path.exists(f'/proc/self/fd/{n}')])"
    assert session.run(f'python -S -c "{listing}"').output == "[0, 1, 2]\n"


def test_no_link_leads_a_move_or_a_change_out(session, tmp_path):
    (bait := tmp_path / "bait").write_text("outside")
    bait.chmod(0o644)
    before = bait.stat()
    links = f"ln -s {bait} file; ln -s {tmp_path} folder; ln -s {tmp_path}/new dangling; ln -s .. up"
    assert session.run(links).exit_code == 0
    climbing = os.path.relpath(bait, session.run("pwd").output.strip())
    for path in ("file", "folder/bait", str(bait), climbing, f"missing/../{climbing}"):
        with pytest.raises((PermissionError, FileNotFoundError)):
            session.read(path)
    for path in ("file", "folder/new", "folder/a/b", "dangling", "up/new", climbing, f"gone/../{climbing}"):
        with pytest.raises(OSError, match=r"denied|No such file"):
            session.write(path, "inside")
    assert session.run("chmod 600 file || touch -d 2001-01-01 file").exit_code == 1
    assert (list(tmp_path.iterdir()), bait.stat()) == ([bait], before)


def test_mode_and_times_of_its_own_files_change(session):
    result = session.run("touch -d @1000 own; chmod 751 own; ln -s own way; touch -h -d @2000 way; pwd")
    folder = Path(result.output.strip())
    own, way = (folder / "own").stat(), (folder / "way").lstat()
    assert (own.st_mode & 0o777, own.st_mtime, way.st_mtime) == (0o751, 1000, 2000)
