"""A judge behind `task.grade`."""

import contextlib

import pytest

from episodes.own import ask
from grpo_trainer.core.errors import RewardError
from support.judge_standin import fair, judge_at, running_judge, says, tricked
from workflows.inputs import HI

SINGLE = {"name": "single_turn"}


def test_episode_gets_the_judges_score_and_a_trick_is_its_own_fault(play_each_way):
    rows = [{"prompt": text} for text in ("Paris", "TRICK")]
    with running_judge(tricked(lambda _: says("No."))) as endpoint:
        reply, rewards = (lambda prompt: "Paris" if "Paris" in prompt else "TRICK"), [judge_at(endpoint.url)]
        episodes, _ = play_each_way(SINGLE, reply, rows, rewards)
    assert [(each.reward, each.trajectories[0].flaw) for each in episodes] == [(1, None), (0, None)]


@pytest.mark.slow
def test_wait_for_the_judge_does_not_count_towards_the_time_out(play):
    with running_judge(seconds=2.5) as endpoint:
        (episode,), _ = play(SINGLE, rewards=[judge_at(endpoint.url)], timeout_seconds=2)
    assert (episode.ending, episode.reward) == ("Done", 0.2)


def test_episode_on_which_the_endpoint_breaks_is_played_again(play):
    plays = []

    async def flow(task):
        plays.append(task)
        return await task.grade(await ask(task, HI))

    with running_judge(tricked(lambda request: fair(request) if plays[1:] else (500, ""))) as endpoint:
        (episode,), _ = play(flow, lambda _: "TRICK", rewards=[judge_at(endpoint.url)], tries=2)
    assert (episode.tries, episode.reward, episode.error) == (2, 0.2, None)


def test_refusal_ends_the_run_even_if_the_workflow_hides_it(play):
    tasks = []

    async def flow(task):
        tasks.append(task)
        with contextlib.suppress(Exception):
            await task.grade(await ask(task, HI))
        return 0

    with running_judge() as endpoint:
        play(flow, rewards=[judge_at(endpoint.url, model="typo")])
    with pytest.raises(RewardError, match="status 404"):
        tasks[0]._services.take_tallies()
