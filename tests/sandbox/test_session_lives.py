"""How sessions begin and end at the router: its protocol, expiry, draining, and the death of its parts."""

import asyncio
import os
import signal
from pathlib import Path

import aiohttp
import psutil
import pytest

from grpo_api.sessions import SESSION_PATH
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from support.router import TOKEN, refusal, running_router, suite, wait_until
from support.sessions import DAEMON, SMALL, session_at, traces_of

HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def router():
    with running_router(*SMALL) as router:
        yield router


def keeper_of(session):
    return psutil.Process(int(session.run("echo $PPID").output))


def answers_to(router, *messages, headers=HEADERS):
    async def converse():
        async with (
            aiohttp.ClientSession(headers=headers) as client,
            client.ws_connect(router.url + SESSION_PATH) as socket,
        ):
            for message in messages:
                await socket.send_json(message)
            return [answer.json() async for answer in socket]

    return asyncio.run(converse())


def test_a_bad_call_ends_the_session_and_names_the_field(router):
    opened, ended = answers_to(router, {"kind": "Shell", "source": "ls", "timeoutSeconds": 0})
    assert (opened["kind"], ended["reason"]) == ("Opened", "BadCall")
    assert "timeoutSeconds" in ended["message"]
    slow = {"kind": "Shell", "source": "sleep 20", "timeoutSeconds": 30}
    assert "before the answer" in answers_to(router, slow, slow)[-1]["message"]


@pytest.mark.parametrize(("headers", "status"), [({}, 401), (HEADERS | {"Origin": "http://page"}, 403)])
def test_strangers_and_web_pages_get_no_session(router, headers, status):
    with pytest.raises(aiohttp.WSServerHandshakeError) as error:
        answers_to(router, headers=headers)
    assert error.value.status == status


def test_metrics_count_sessions_and_what_stopped_their_calls(router):
    closed = router.metric("sessions_ended_total", reason="Closed")
    with session_at(router) as session:
        session.run("sleep 9", timeout_seconds=0.05)
        assert router.metric("sessions") == 1
        assert router.grade(suite(("", "1")), "print(1)").passed
    assert router.metric("session_calls_total", kind="Shell", exceeded="time") == 1
    assert (router.metric("sessions"), router.metric("sessions_ended_total", reason="Closed")) == (
        0,
        closed + 1,
    )


def test_end_processes_leaves_only_the_files(router):
    with session_at(router) as session:
        daemon = psutil.Process(int(session.run(DAEMON).output))
        session.python("n = open('kept', 'w').close()")
        session.end_processes()
        assert not daemon.is_running()
        assert ("NameError" in session.python("n").output, session.read("kept")) == (True, b"")


def test_a_router_with_no_pods_refuses_an_image(router):
    with pytest.raises(RewardError, match=r"spec\.sandbox\.pods"), session_at(router, image="app:1"):
        pass


def test_a_killed_keeper_is_an_outage_and_leaves_nothing(router):
    with session_at(router) as session:
        remain = traces_of(session)
        keeper_of(session).kill()
        with pytest.raises(SandboxUnavailable, match="keeper ended"):
            session.run("ls")
    wait_until(lambda: not remain())


@pytest.mark.slow
def test_sessions_outlast_the_nursery_and_a_new_one_clears_up_only_what_is_nobodys(tmp_path):
    with running_router(*SMALL, TMPDIR=str(tmp_path)) as router, session_at(router) as old:
        old.write("mine", "kept")
        [held] = tmp_path.glob("grpo-session-*")
        (left := tmp_path / "grpo-session-left").mkdir()
        for folder in (held, left):
            os.utime(folder, (0, 0))
        keeper_of(old).parent().kill()
        with session_at(router) as new:
            assert new.run("ls").exit_code == 0
        assert (old.read("mine"), left.exists()) == (b"kept", False)


@pytest.mark.slow
def test_an_idle_session_expires():
    call = {"kind": "Shell", "source": "sleep 99 & echo $! $PWD; sleep 1.2", "timeoutSeconds": 30}
    with running_router(*SMALL, "--session-idle-seconds", "1") as router:
        # On a busy machine a session can expire before its first call.
        _, executed, ended = wait_until(lambda: len(answers := answers_to(router, call)) == 3 and answers)
        pid, folder = executed["output"].split()
        assert (ended["reason"], psutil.pid_exists(int(pid)), Path(folder).exists()) == (
            "Expired",
            False,
            False,
        )
        with session_at(router) as session:
            wait_until(lambda: router.metric("sessions") == 0)
            with pytest.raises(SandboxUnavailable, match="no call for 1 s"):
                session.run("ls")


def test_a_draining_router_serves_open_sessions_and_opens_none():
    with running_router(*SMALL) as router:
        with session_at(router) as session:
            router.process.send_signal(signal.SIGTERM)
            wait_until(lambda: router.get("/readyz").status_code == 503)
            with (
                pytest.raises(SandboxUnavailable, match="shutting down"),
                session_at(router, max_wait_seconds=0),
            ):
                pass
            remain = traces_of(session)
        assert (router.process.wait(30), remain()) == (0, False)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_the_routers_end_is_an_outage_and_leaves_nothing(number):
    with running_router(*SMALL, "--drain-seconds", "0.1") as router, session_at(router) as session:
        remain, keeper = traces_of(session), keeper_of(session)
        nursery = keeper.parent()
        router.process.send_signal(number)
        with pytest.raises(SandboxUnavailable):
            session.run("sleep 60", timeout_seconds=90)
        wait_until(lambda: not remain() and not keeper.is_running())
        wait_until(lambda: not nursery.is_running() or nursery.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_sessions_that_hold_the_routers_memory_make_others_wait_and_are_lost_before_it_runs_out():
    cell = "block = b'x' * (70 << 20)"
    with running_router(*SMALL, "--memory-mib", "128") as router, session_at(router) as first:
        with session_at(router) as second:
            first.python(cell)
            [refused] = answers_to(router)
            assert (refused["reason"], refused["message"]) == ("Full", "its sessions hold half of its memory")
            assert second.run("echo fits").output == "fits\n"
            # It would have given the memory back before its end.
            with pytest.raises(SandboxUnavailable, match="together hold over 128 MiB"):
                second.python(f"{cell}; import time; time.sleep(20); del block")
        assert first.python("len(block) >> 20").output == "70\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--isolation", "Runtime", "--max-landlock-abi", "0"), "sessions need Landlock"),
        (("--memory-mib", "100"), "lower sandbox.sessions.memoryMib"),
    ],
)
def test_a_router_that_is_asked_for_sessions_and_can_hold_none_does_not_start(flags, cause):
    assert cause in refusal("--sessions", "1", *flags)
