"""The client of sessions, against real routers."""

import asyncio
import contextlib
import contextvars
import gc
import itertools
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from grpo_api.contract import Env
from grpo_api.open_files import raise_open_file_limit
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.episodes.play import LiveEpisode
from grpo_trainer.runtime.playing_now import EPISODE
from grpo_trainer.sessions import open_blocking_session, open_session
from support.router import TOKEN, running_router, wait_until
from support.sessions import SMALL, async_session_at, session_at, traces_of

PLACES = 4


@pytest.fixture(scope="module")
def router():
    with running_router(*SMALL, "--sessions", str(PLACES)) as router:
        yield router


class Service:
    """Gives each connection to the next router in turn, as a Kubernetes Service may."""

    def __init__(self, *routers):
        self._ports = itertools.cycle([urlsplit(router.url).port for router in routers])
        self.drops_replies = False

    @contextlib.asynccontextmanager
    async def serving(self):
        async with await asyncio.start_server(self._relay, "127.0.0.1", 0) as server:
            self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            yield self

    async def _relay(self, from_client, to_client):
        from_router, to_router = await asyncio.open_connection("127.0.0.1", next(self._ports))

        async def copy(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                while (data := await reader.read(1 << 16)) and not (
                    self.drops_replies and b"Executed" in data
                ):
                    writer.write(data)

        await asyncio.gather(copy(from_client, to_router), copy(from_router, to_client))


async def remembers(opening, number):
    async with opening as session:
        await session.write("mine", str(number))
        await asyncio.sleep(0)
        return int(await session.read("mine"))


def test_the_router_and_its_token_are_the_pods(router, monkeypatch):
    monkeypatch.delenv(Env.SANDBOX_URL, raising=False)
    with pytest.raises(RewardError, match=r"spec\.sandbox\.sessions"), open_blocking_session():
        pass
    monkeypatch.setenv(Env.SANDBOX_URL, router.url)
    monkeypatch.setenv(Env.SANDBOX_TOKEN, TOKEN)
    assert asyncio.run(remembers(open_session(), 7)) == 7
    with pytest.raises(RewardError, match="refused the token"), open_blocking_session(url=router.url):
        pass


@pytest.mark.parametrize(("path", "cause"), [("", "refused the token"), ("/older", "as new as the trainer")])
def test_what_no_wait_can_mend_is_no_outage_and_shows_no_token(router, path, cause):
    token = "-".join(["not", "for", "logs"])
    with (
        pytest.raises(RewardError, match=cause) as error,
        open_blocking_session(url=router.url + path, token=token),
    ):
        pass
    assert not isinstance(error.value, SandboxUnavailable)
    assert token not in "".join(traceback.format_exception(error.value))


def test_misuse_is_no_outage(router):
    with session_at(router) as session, pytest.raises(ValueError, match="timeout_seconds"):
        session.run("ls", timeout_seconds=0)
    with pytest.raises(RewardError, match="inside its `with` block") as error:
        session.run("ls")
    assert not isinstance(error.value, SandboxUnavailable)


def test_threads_with_loops_of_their_own_and_blocking_threads_wait_their_turn(router):
    def play(number):
        if number % 2:
            return asyncio.run(remembers(async_session_at(router, max_wait_seconds=0), number))
        with session_at(router, max_wait_seconds=0) as session:
            return int(session.run(f"echo {number}").output)

    with ThreadPoolExecutor(4 * PLACES) as threads:
        assert list(threads.map(play, range(32))) == list(range(32))


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.acceptance)])
def test_many_tasks_on_one_loop_share_few_places(router, count):
    async def play():
        openings = (async_session_at(router, max_wait_seconds=0) for _ in range(count))
        return await asyncio.gather(*map(remembers, openings, range(count)))

    raise_open_file_limit()
    assert asyncio.run(play()) == list(range(count))


def test_calls_of_one_session_take_turns_and_a_cancelled_one_leaves_no_stale_answer(router):
    async def play():
        async with async_session_at(router) as session:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.run("sleep 0.2; echo stale"), 0.05)
            return await asyncio.gather(*(session.run(f"echo {number}") for number in range(3)))

    assert [result.output for result in asyncio.run(play())] == ["0\n", "1\n", "2\n"]


@pytest.mark.parametrize("cancellations", [1, 5])
def test_a_cancelled_task_closes_its_session_in_the_middle_of_a_command(router, cancellations):
    async def episode(started):
        async with async_session_at(router) as session:
            started.set()
            await session.run("sleep 100", timeout_seconds=200)

    async def play():
        task = asyncio.create_task(episode(started := asyncio.Event()))
        await started.wait()
        assert router.metric("sessions") == 1
        for _ in range(cancellations):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert task.cancelled()
        await asyncio.to_thread(wait_until, lambda: router.metric("sessions") == 0)

    wait_until(lambda: router.metric("sessions") == 0)
    asyncio.run(play())


def test_a_blocking_session_that_is_never_left_ends_with_its_object_or_its_process(router):
    opening = session_at(router)
    remain = traces_of(opening.__enter__())
    del opening
    gc.collect()
    wait_until(lambda: not remain())
    script = (
        "import sys; from grpo_trainer.sessions import open_blocking_session as o\n"
        f"held = o(url={router.url!r}, token={TOKEN!r}); held.__enter__().run('ls')\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    wait_until(lambda: router.metric("sessions") == 0)


def test_a_lost_reply_is_an_outage_and_the_command_is_not_sent_again(router):
    async def play():
        async with Service(router).serving() as service, async_session_at(service) as session:
            service.drops_replies = True
            for _ in range(2):
                with pytest.raises(SandboxUnavailable, match="connection was lost"):
                    await session.python("1")

    before = router.metric("session_calls_total", kind="Python", exceeded="none")
    asyncio.run(play())
    assert router.metric("session_calls_total", kind="Python", exceeded="none") == before + 1


def test_opening_waits_out_an_outage_and_calls_stay_with_their_replica(router):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    url, reasons = f"http://127.0.0.1:{port}", []
    with (
        pytest.raises(SandboxUnavailable, match="Gave up waiting"),
        open_blocking_session(url=url, max_wait_seconds=0),
    ):
        pass

    async def play(stack):
        waiting = asyncio.create_task(
            remembers(open_session(url=url, token=TOKEN, on_wait=reasons.append), 5)
        )
        await asyncio.to_thread(wait_until, lambda: reasons)
        late = stack.enter_context(running_router(*SMALL, "--port", str(port)))
        assert await waiting == 5
        async with Service(router, late).serving() as service:
            numbers = await asyncio.gather(*(remembers(async_session_at(service), n) for n in range(6)))
        assert (numbers, late.metric("sessions_ended_total", reason="Closed")) == (list(range(6)), 1 + 3)

    with contextlib.ExitStack() as stack:
        asyncio.run(play(stack))
    assert ("cannot be reached" in reasons[0], reasons[-1]) == (True, None)


@pytest.mark.parametrize(("neighbours", "memory_mib"), [(4, 1024), (1, 128)], ids=["cores", "memory"])
def test_an_episodes_clock_stands_still_only_while_its_command_is_queued(neighbours, memory_mib):
    episode, context = LiveEpisode(None, group=0, seed=0, with_entropy=False), contextvars.copy_context()
    context.run(EPISODE.set, episode)
    command = "echo > started; until [ -e go ]; do sleep 0.1; done"
    with (
        running_router(*SMALL, "--memory-mib", str(memory_mib)) as router,
        ThreadPoolExecutor(neighbours + 1) as threads,
        contextlib.ExitStack() as stack,
    ):
        *others, own = (stack.enter_context(session_at(router)) for _ in range(neighbours + 1))
        *theirs, folder = (Path(session.run("pwd").output.strip()) for session in (*others, own))
        calls = [threads.submit(session.run, command) for session in others]
        wait_until(lambda: all((each / "started").exists() for each in theirs))
        calls.append(threads.submit(context.run, own.run, command))
        wait_until(lambda: episode.wait_reason)
        assert (episode.stopwatch.is_paused, (folder / "started").exists()) == (True, False)
        for each in theirs:
            (each / "go").touch()
        wait_until(lambda: (folder / "started").exists() and not episode.stopwatch.is_paused)
        (folder / "go").touch()
        assert [call.result().exit_code for call in calls] == [0] * len(calls)
