"""Episodes that raise, hang or wait, and how many run at once."""

import asyncio
import contextlib
import threading

import openai
import pytest

from episodes.own import ask
from grpo_trainer.episodes import metrics
from rewards.harness import ADD, SUMS, RunningRouter, fenced, service
from workflows.inputs import HI, OWN


def test_episode_that_raises_or_hangs_costs_itself_alone_and_is_counted(play):
    troubles = ["block", "wait", "raise", "exit", "overflow", "text", "none", "fine"]
    episodes, _ = play(OWN, rows=[{"trouble": each} for each in troubles], timeout_seconds=2, tries=2)
    assert [(each.ending, each.tries, each.reward is not None) for each in episodes] == [
        ("TimedOut", 1, True),
        ("TimedOut", 1, True),
        ("Error", 2, True),
        ("Error", 2, True),
        ("PromptTooLong", 1, True),
        ("Error", 2, True),
        ("Done", 1, False),
        ("Done", 1, True),
    ]
    assert ("returned 'good'" in episodes[5].error, "maxPromptTokens is 400" in episodes[4].error) == (
        True,
        True,
    )


@pytest.mark.slow
def test_episode_waits_out_an_outage_of_the_sandbox_while_one_that_hangs_times_out(play_each_way):
    is_back = threading.Event()

    async def flow(task):
        await ask(task, HI)
        if task.row["reply"]:
            return await task.grade(task.row["reply"])
        try:
            await asyncio.sleep(1000)
        finally:  # it started last, so the outage is longer than the others' time too
            is_back.set()

    rows = [{"verification_info": SUMS, "reply": reply} for reply in (fenced(ADD), "No code.", "")]
    rewards = [{"name": "binary_code"}, {"name": "format", "pattern": "No.*", "weight": 0.25}]
    with (
        contextlib.closing(RunningRouter()) as router,
        service(lambda _: router.port if is_back.is_set() else b"") as url,
    ):
        episodes, _ = play_each_way(flow, rows=rows, rewards=rewards, url=url, timeout_seconds=2)
    assert [(each.ending, each.reward) for each in episodes] == [
        ("Done", 1),
        ("Done", 0.25),
        ("TimedOut", 0),
    ]
    assert episodes[0].metrics == {"rewards/binary_code": 1, "rewards/format": 0}


def test_no_more_episodes_run_at_once_than_allowed_and_a_slow_one_holds_none_back(play_each_way):
    running, counts, ended = set(), [], []

    async def flow(task):
        running.add(task.row["id"])
        counts.append(len(running))
        while task.row["id"] == 0 and len(ended) < 5:
            await asyncio.sleep(0.01)
        await ask(task, HI)
        running.remove(task.row["id"])
        ended.append(task.row["id"])
        return 1

    play_each_way(flow, rows=[{"id": number} for number in range(6)], max_concurrent=2, timeout_seconds=30)
    assert (max(counts), ended) == (2, [1, 2, 3, 4, 5, 0])


def test_tool_that_the_workflow_has_given_up_on_does_not_hold_its_episode(play_each_way):
    release = threading.Event()

    async def flow(task):
        await ask(task, HI)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(release.wait, 60), 0.1)
        return 1

    (episode,), _ = play_each_way(flow, timeout_seconds=15)
    release.set()
    assert (episode.ending, episode.reward) == ("Done", 1)


def test_error_after_a_long_prompt_was_shortened_is_an_error(play_each_way):
    async def flow(task):
        with contextlib.suppress(openai.BadRequestError):
            await ask(task, [{"role": "user", "content": "x" * 1000}])
        await ask(task, HI)
        raise KeyError("no such tool")

    (episode,), _ = play_each_way(flow, tries=2)
    assert (episode.ending, episode.tries) == ("Error", 2)


def test_outgrowing_the_context_and_raising_are_failures_in_the_means(play):
    episodes, _ = play(
        OWN | {"successReward": 0}, rows=[{"trouble": t} for t in ("overflow", "raise", "fine")]
    )
    assert metrics.means(episodes)["success"] == 1 / 3
