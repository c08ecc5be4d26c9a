"""Sessions whose first process is the kit's, at a real router. cluster/test_session_pods.py has real pods."""

import errno
import socket
import subprocess

import pytest
import requests

from grpo_api.session_pods import KIT_COMMAND, KIT_PATH, ORDERS_PATH
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.sessions import BadImage
from sandbox.pod_node import MEMORY_MIB, running_node, write_kit
from support.router import TOKEN, refusal, wait_until
from support.sessions import session_at

pytestmark = pytest.mark.xdist_group("pods")
SLEEPER = "setsid sleep 100 >/dev/null & echo $! >pid"
IS_SLEEPING = "kill -0 $(cat pid)"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return write_kit(tmp_path_factory.mktemp("kit"))


@pytest.fixture(scope="module")
def node(kit, tmp_path_factory):
    flags = ("--pods", "3", "--warm-pods", "1", "--pod-image", "usual:1")
    with running_node(kit, tmp_path_factory.mktemp("pods"), *flags) as node:
        yield node


@pytest.fixture
def session(node):
    with session_at(node.router) as session:
        yield session


def process_of(node, session):
    return node.pods[session.run("basename $PWD").output.strip()]


def test_session_is_a_pod_of_its_image_or_of_the_default_and_an_empty_one_is_the_jail(node):
    for image, expected in (("other:2", "other:2\n"), (None, "usual:1\n"), ("", "\n")):
        with session_at(node.router, image=image) as session:
            assert session.run("echo $IMAGE").output == expected


def test_pod_serves_one_session_and_ends_with_it(node):
    with session_at(node.router) as session:
        session.run(SLEEPER)
        process = process_of(node, session)
    wait_until(lambda: process.poll() is not None)
    with session_at(node.router) as session:
        assert session.run("ls").output == ""


def test_commands_cells_and_files_behave_as_in_the_jail(session, tmp_path):
    session.write("a/b.txt", b"\xff1")
    session.write(tmp_path / "elsewhere", "2")
    result = session.run(f"cat {tmp_path}/elsewhere; cd a; cp b.txt c.txt; echo no >&2; exit 3")
    assert (result.output, result.exit_code, session.read("a/c.txt")) == ("2no\n", 3, b"\xff1")
    session.write("ast.py", "raise SystemExit")
    assert [session.python(cell).output for cell in ("n = 6", "n * 7")] == ["", "42\n"]
    assert session.python(f"len('{'x' * 900_000}')").output == "900000\n"
    assert session.run("yes | head -c 1000000").is_cut
    assert session.run("kill -SEGV $$").exit_code == 139
    assert session.run("echo \0").exit_code == 126


@pytest.mark.parametrize(
    ("path", "number"),
    [
        ("none", errno.ENOENT),
        (".", errno.EISDIR),
        ("pipe", errno.EINVAL),
        ("/dev/zero", errno.EINVAL),
        ("huge", errno.EFBIG),
        ("a\0", errno.EINVAL),
    ],
)
def test_file_that_cannot_be_read_is_an_os_error(session, path, number):
    session.run("mkfifo pipe; truncate -s 17M huge")
    with pytest.raises(OSError, match=f"Errno {number}"):
        session.read(path)


def test_time_out_ends_the_call_alone_and_end_processes_ends_all(session):
    session.run(SLEEPER)
    session.python("n = 1")
    assert session.run("sleep 100", timeout_seconds=0.1).is_timed_out
    assert (session.run(IS_SLEEPING).exit_code, session.python("n").output) == (0, "1\n")
    assert "variables are lost" in session.python("while True: pass", timeout_seconds=0.1).output
    session.python("n = 1")
    session.end_processes()
    assert session.run(IS_SLEEPING).exit_code == 1
    assert "NameError" in session.python("n").output


def test_too_much_memory_stops_the_commands_and_keeps_the_files(session):
    session.write("kept", "1")
    result = session.python(f"import time; x = b'x' * ({MEMORY_MIB + 20} << 20); time.sleep(60)")
    assert (result.exit_code, f"may use {MEMORY_MIB} MiB" in result.output) == (None, True)
    assert session.read("kept") == b"1"


def test_commands_cannot_end_or_read_the_first_process(session):
    for command in ("prlimit --pid 1 --nofile=0", "cat /proc/1/environ", "ls -l /proc/1/fd/"):
        assert session.run(command).exit_code, command
    session.run("for signal in INT TERM STOP SEGV KILL; do kill -$signal 1; done; kill -9 -1")
    assert session.run("echo here").output == "here\n"


def test_commands_get_only_tcp_on_loopback(session):
    result = session.python(
        """
from socket import *
server = create_server(("127.0.0.1", 0))
create_connection(server.getsockname()).send(b"hi")
print(server.accept()[0].recv(2), server.getsockopt(SOL_SOCKET, SO_BINDTODEVICE, 16))
for attempt in (
    lambda: socket().setsockopt(SOL_SOCKET, SO_BINDTODEVICE, b""),
    lambda: socket(AF_INET, SOCK_DGRAM),
    lambda: socket(AF_INET, SOCK_STREAM, IPPROTO_SCTP),
    lambda: socket(AF_INET6),
):
    try:
        print(attempt())
    except OSError as error:
        print(error.errno)
"""
    )
    refusals = (errno.EPERM, errno.EACCES, errno.EACCES, errno.EAFNOSUPPORT)
    assert result.output.splitlines() == [r"b'hi' b'lo\x00'", *map(str, refusals)]


def test_pod_that_is_lost_is_an_outage(node, session):
    process_of(node, session).kill()
    with pytest.raises(SandboxUnavailable, match="its pod is lost"):
        session.run("sleep 100")


def test_pod_that_its_commands_destroy_is_no_outage(node, session, monkeypatch):
    monkeypatch.setattr(node, "ending", "OutOfMemory")
    process_of(node, session).kill()
    for result in (session.run("sleep 100"), session.python("1")):
        assert (result.exit_code, "ran it out of memory" in result.output) == (None, True)
    session.end_processes()
    with pytest.raises(OSError, match=f"Errno {errno.EIO}"):
        session.read("any")


def test_image_that_cannot_start_is_told_from_a_run_that_can_have_no_pods(node):
    node.states |= {
        "typo:1": {"state": "BadImage", "message": "not found"},
        "any:1": {"state": "Refused", "message": "violates PodSecurity"},
    }
    for image, kind, words in (
        ("typo:1", BadImage, "typo:1 cannot hold one: not found"),
        ("$(x) y", BadImage, "not the name of an image"),
        ("any:1", RewardError, "violates PodSecurity"),
    ):
        with pytest.raises(kind, match=words) as caught, session_at(node.router, image=image):
            pass
        assert caught.type is kind


def test_image_whose_shell_cannot_run_is_bad_and_gives_no_failed_commands(node, tmp_path):
    (tmp_path / "bash").write_bytes(b"\x7fELF of another processor")
    (tmp_path / "bash").chmod(0o755)
    node.variables["foreign:1"] = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    with pytest.raises(BadImage, match="Exec format error"), session_at(node.router, image="foreign:1"):
        pass


def test_ticket_works_once_and_only_the_operator_learns_it(node, session):
    for headers in ({}, {"Authorization": f"Bearer {TOKEN}"}):
        reply = requests.post(node.router.url + ORDERS_PATH, json={"pods": {}}, headers=headers, timeout=30)
        assert reply.status_code == 401
    for ticket in (node.started[0].ticket, "0" * 32):
        with socket.create_connection(("127.0.0.1", node.port), timeout=30) as impostor:
            impostor.sendall(ticket.encode())
            assert impostor.recv(1) == b""
    assert "GRPO_ORDERS_TOKEN" in refusal("--pods", "1")


def test_server_refuses_to_run_beside_other_processes(kit):
    command = [part.replace(KIT_PATH, str(kit)) for part in KIT_COMMAND]
    assert "only as process 1" in subprocess.run(command, capture_output=True, text=True).stderr
