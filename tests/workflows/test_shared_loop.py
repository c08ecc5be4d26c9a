"""Workflows that share an event loop, and what happens when one of them misuses it."""

import asyncio
import os
import sys
import threading
import time
from dataclasses import replace

import pytest

from episodes.own import ask, chat
from support.local import eventually
from workflows.inputs import HI


def rows(*troubles):
    return [{"trouble": each} for each in troubles]


def on_shared_loop():
    return threading.current_thread().name == "episodes"


@pytest.mark.parametrize(("concurrency", "loops"), [(None, 3), ("Threads", 3), ("SharedLoop", 1)])
def test_workflow_of_a_user_shares_a_loop_only_if_it_opts_in(concurrency, loops, play):
    seen = set()

    async def flow(task):
        seen.add(asyncio.get_running_loop())

    play(flow, rows=rows(1, 2, 3), concurrency=concurrency)
    assert len(seen) == loops


def test_shared_loop_gives_the_episodes_that_threads_give(play):
    data = [{"prompt": f"Say {number}."} for number in range(4)]
    threads, shared = (
        [replace(each, seconds=0) for each in play(chat, lambda p: p[-9:], data, concurrency=how)[0]]
        for how in ("Threads", "SharedLoop")
    )
    assert (shared, {each.error for each in shared}) == (threads, {None})


def test_episodes_open_no_files(play):
    counts, all_here = [], asyncio.Barrier(30)

    async def flow(task):
        await ask(task, HI)
        counts.append(len(os.listdir("/dev/fd")))  # noqa: PTH208
        await all_here.wait()
        return 1

    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    play(flow, rows=rows(*range(30)), concurrency="SharedLoop", timeout_seconds=60)
    assert (len(counts), max(counts) - before < 30) == (30, True)


def test_tasks_that_an_episode_leaves_behind_are_cancelled_and_no_others(play):
    left = {}

    async def flow(task):
        left[task.row["trouble"]] = asyncio.create_task(asyncio.sleep(1000))
        await ask(task, HI)
        while task.row["trouble"] == "slow" and not left["quick"].done():
            await asyncio.sleep(0.01)
        return float(not left["slow"].done())

    episodes, _ = play(flow, rows=rows("quick", "slow"), concurrency="SharedLoop", timeout_seconds=60)
    assert [(each.reward, each.error) for each in episodes] == [(1, None)] * 2
    assert all(each.cancelled() for each in left.values())


@pytest.mark.parametrize(
    ("trouble", "ending"),
    [("exit", "Error"), ("exit in a task", "Error"), ("cancel all", "Done"), ("stop the loop", "Done")],
)
def test_episode_that_would_end_its_loop_costs_the_others_nothing(trouble, ending, play):
    has_asked, has_happened = threading.Event(), threading.Event()

    async def leave():
        sys.exit(3)

    async def flow(task):
        await ask(task, HI)
        if not task.row["trouble"]:
            has_asked.set()
            await asyncio.to_thread(has_happened.wait, 60)
            return 1
        await asyncio.to_thread(has_asked.wait, 60)
        has_happened.set()
        if trouble == "cancel all":
            for each in asyncio.all_tasks() - {asyncio.current_task()}:
                each.cancel()
        elif trouble == "stop the loop":
            asyncio.get_running_loop().stop()
        else:
            await (leave() if trouble == "exit" else asyncio.create_task(leave()))
        return 1

    (culprit, other), prompts = play(flow, rows=rows(trouble, ""), concurrency="SharedLoop")
    assert (culprit.ending, other.reward, other.tries, len(prompts)) == (ending, 1, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wait", "spin"])
def test_episode_that_blocks_is_timed_out_and_those_behind_it_go_on(how, play, caplog):
    has_asked, is_blocked, release = threading.Semaphore(0), threading.Event(), threading.Event()

    async def block():
        is_blocked.set()
        if how == "wait":
            release.wait(60)
        while how == "spin":
            pass

    async def flow(task):
        await ask(task, HI)
        if task.row["trouble"] == "block":
            for _ in range(2):
                await asyncio.to_thread(has_asked.acquire)
            await asyncio.create_task(block())
        has_asked.release()
        await asyncio.to_thread(is_blocked.wait, 60)
        await ask(task, HI)
        await asyncio.sleep(1000 if task.row["trouble"] == "hang" else 0)
        return 1

    data = rows("block", "none", "hang", "queued")
    episodes, prompts = play(flow, rows=data, concurrency="SharedLoop", timeout_seconds=4, max_concurrent=3)
    release.set()
    assert [(each.ending, each.blame, each.tries) for each in episodes] == [
        ("TimedOut", "model", 1),
        ("Done", None, 1),
        ("TimedOut", "model", 1),
        ("Done", None, 1),
    ]
    for words in ("blocked the shared event loop", "test_shared_loop.py, line", "concurrency to Threads"):
        assert (words in episodes[0].error, words in caplog.text, words in episodes[2].error) == (
            True,
            True,
            False,
        )
    assert len(prompts) == 7  # those that were moved did not ask again for what they had
    eventually(lambda: not any(thread.name == "episodes" for thread in threading.enumerate()), seconds=30)


@pytest.mark.slow
def test_episodes_that_take_turns_at_blocking_are_not_charged_for_each_other(play):
    threads = set()

    async def flow(task):
        await ask(task, HI)
        for _ in range(5):
            threads.add(on_shared_loop())
            time.sleep(0.2)
            await asyncio.sleep(0)
        return 1

    episodes, _ = play(flow, rows=rows(*range(8)), concurrency="SharedLoop", timeout_seconds=4)
    assert ({(each.ending, each.tries) for each in episodes}, threads) == ({("Done", 1)}, {True, False})


@pytest.mark.slow
def test_own_time_limit_that_passes_behind_a_blocking_episode_is_not_the_models_fault(play):
    is_timing = threading.Event()

    async def flow(task):
        await ask(task, HI)
        if task.row["trouble"]:
            await asyncio.to_thread(is_timing.wait, 60)
            time.sleep(2)
            return 1
        async with asyncio.timeout(1.5):
            is_timing.set()
            for _ in range(5):
                await asyncio.sleep(0.1)
        return 1

    episodes, _ = play(flow, rows=rows("block", ""), concurrency="SharedLoop")
    assert [(each.reward, each.error) for each in episodes] == [(1, None)] * 2


def test_what_the_sampler_raises_cancels_every_episode(play):
    cancelled = []

    async def flow(task):
        try:
            await ask(task, HI)
        except asyncio.CancelledError:
            cancelled.append(task.row["trouble"])
            raise

    with pytest.raises(ZeroDivisionError):
        play(flow, lambda _: 1 / 0, rows(1), concurrency="SharedLoop")
    eventually(lambda: cancelled == [1])
