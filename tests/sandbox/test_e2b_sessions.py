"""Sessions with the E2B provider, through the real SDK, against a stand-in on loopback."""

import asyncio

import pytest

from grpo_api.sessions import Execute
from grpo_sandbox.jail.session.messages import Limits
from grpo_trainer.core.errors import SandboxUnavailable
from support.e2b_standin import API_KEY, TEMPLATE, e2b_standin
from support.router import need_jail, running_router, suite, wait_until
from support.sessions import session_at, traces_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("e2b")]

FLAGS = ("--provider", "E2B", "--e2b-creations-per-second", "50", "--session-memory-mib", "96")


@pytest.fixture(scope="module")
def routed():
    """Two sandboxes, and so one session."""
    with e2b_standin() as e2b:
        with running_router(
            *FLAGS, "--e2b-max-concurrent", "2", "--sessions", "9", **e2b.variables
        ) as router:
            yield e2b, router
        assert (router.process.returncode, e2b.alive, e2b.most_alive) == (0, {}, 2)


def test_a_session_works_and_leaves_nothing_in_a_sandbox_that_is_reused(routed):
    e2b, router = routed
    with session_at(router) as session:
        created = len(e2b.creations)
        session.write("d/a.bin", b"\xff\0")
        session.python("x = open('d/a.bin', 'rb').read()")
        assert session.python("x").output == "b'\\xff\\x00'\n"
        assert session.read("d/a.bin") == b"\xff\0"
        with pytest.raises(FileNotFoundError):
            session.read("none")
        assert session.run("sleep 9", timeout_seconds=0.1).is_timed_out
        assert "96 MiB of memory" in session.python("x = b'x' * (120 << 20)").output
        assert API_KEY not in session.run("env").output
        remain = traces_of(session)
    assert not remain()
    with session_at(router) as session:
        assert session.run("ls").output == ""
    assert len(e2b.creations) == created


def test_a_command_whose_reply_is_lost_runs_once(routed):
    e2b, router = routed
    with session_at(router) as session:
        e2b.faults["execute"] += ["cut", "empty"]
        assert session.run("echo once >> log; cat log").output == "once\n"
        assert (e2b.faults["execute"], session.read("log")) == ([], b"once\n")


def test_sessions_leave_a_sandbox_for_grading(routed):
    _, router = routed
    with session_at(router):
        assert router.grade(suite(("", "1")), "print(1)").passed
        assert router.metric("session_slots") == 1


def test_sessions_leave_a_sandbox_for_grading_when_no_more_can_be_created(monkeypatch):
    need_jail()
    from grpo_sandbox.providers.e2b_account import Account
    from grpo_sandbox.providers.e2b_pool import Pool

    async def session(pool):
        async with pool.lease(1, for_session=True) as sandbox:
            return sandbox

    async def play(e2b):
        pool = Pool(Account(API_KEY, TEMPLATE, 50, 1, 30), 8, 60)
        async with pool.lease(1, for_session=True) as first:
            e2b.faults["create"] += [429] * 10_000
            second = asyncio.create_task(session(pool))
            await asyncio.to_thread(wait_until, lambda: len(e2b.creations) > 2)
            async with pool.lease(1):
                assert not second.done()
        assert await second is first
        await pool.close()

    with e2b_standin() as e2b:
        for name, value in e2b.variables.items():
            monkeypatch.setenv(name, value)
        asyncio.run(play(e2b))


def test_a_sandbox_that_stops_answering_is_an_outage_and_is_killed(routed):
    e2b, router = routed
    with session_at(router) as session:
        before = set(e2b.alive)
        e2b.faults["execute"] += [502] * 3
        with pytest.raises(SandboxUnavailable, match="E2B failed"):
            session.run("ls")
    wait_until(lambda: before - set(e2b.alive))
    with session_at(router) as session:
        assert session.run("true").exit_code == 0


def test_a_long_session_prolongs_its_sandbox_which_is_then_not_reused(monkeypatch):
    need_jail()
    from grpo_sandbox.providers.e2b_account import LIFE_SECONDS, Account
    from grpo_sandbox.providers.e2b_pool import Pool
    from grpo_sandbox.providers.e2b_sessions import E2BSessions

    async def play(e2b):
        account = Account(API_KEY, TEMPLATE, 50, 1, 30)
        pool = Pool(account, 2, 60)
        async with pool.lease(1) as aged, pool.lease(1):
            aged.ends_at -= LIFE_SECONDS - 100
        async with E2BSessions(pool, account, Limits(96 << 20, 1 << 20, 1000, 1000), 1).open() as session:
            answer = await session.call(Execute(kind="Shell", source=b"echo hi", timeout_seconds=9), None)
            await asyncio.to_thread(wait_until, lambda: aged.is_spent)
        await asyncio.to_thread(wait_until, lambda: aged.id not in e2b.alive)
        await pool.close()
        assert (answer.output, e2b.prolongations) == ("hi\n", [(aged.id, LIFE_SECONDS)])

    with e2b_standin() as e2b:
        for name, value in e2b.variables.items():
            monkeypatch.setenv(name, value)
        asyncio.run(play(e2b))
