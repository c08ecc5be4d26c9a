"""What the model causes counts as wrong, and what it does not cause is left out."""

import itertools

import pytest

from episodes.own import ask
from grpo_api.episodes import Advantages
from grpo_trainer.core.advantages import credit, penalized
from grpo_trainer.core.episode import Episode, Trajectory, Turn
from workflows.inputs import HI

NUMBER = [{"name": "custom", "function": "episodes.own:number_or_none"}]
STRICT = [{"name": "custom", "function": "episodes.own:number"}]


def as_group(episodes):
    return penalized([Episode(**vars(each) | {"group": 0}) for each in episodes])


def advantages(episodes, **settings):
    return [
        [value for steps in each for value in steps]
        for each in credit(episodes, Advantages(method="Mean", **settings))
    ]


def rows(*replies):
    return [{"prompt": f"Say {reply}."} for reply in replies]


def echo(prompt):
    return prompt.partition("Say ")[2].partition(".")[0]


async def parsing(task):
    return float(await ask(task, task.messages))


@pytest.mark.parametrize(
    ("workflow", "rewards"),
    [
        (parsing, None),
        ({"name": "single_turn"}, NUMBER),
        ({"name": "single_turn"}, STRICT),
        ({"name": "single_turn"}, [*NUMBER, {"name": "format"}]),
    ],
)
@pytest.mark.parametrize(("others", "worst"), [((1, 3), 0), ((-1, -4), -4)])
def test_answer_that_cannot_be_read_is_the_worst_of_its_group(workflow, rewards, others, worst, play):
    group = as_group(play(workflow, echo, rows(*others, "prose"), rewards)[0])
    assert [each.reward for each in group] == [*others, worst]
    assert (group[2].is_judged, group[2].is_success, advantages(group)[2][0] < 0) == (True, False, True)


def test_none_for_a_whole_group_means_that_the_reward_does_not_apply(play):
    group = as_group(play({"name": "single_turn"}, echo, rows("a", "b"), NUMBER)[0])
    assert [each.reward for each in group] == [None, None]


def test_row_that_no_answer_could_satisfy_is_not_held_against_the_model(play):
    data = [{"prompt": "Say 1.", "verification_info": None, "nums": "none", "target": 1}]
    (episode,), _ = play({"name": "single_turn"}, echo, data, [{"name": "countdown"}])
    assert (episode.is_judged, episode.blame) == (False, "task")


def test_last_role_whose_answer_has_no_value_is_no_success(play):
    async def flow(task):
        writer, editor = task.trajectory("writer"), task.trajectory("editor")
        draft = await ask(writer, [{"role": "user", "content": "Say 1."}])
        final = await ask(editor, [{"role": "user", "content": "Say prose."}])
        return {writer: await task.grade(draft), editor: await task.grade(final)}

    (episode,), _ = play(flow, echo, rewards=NUMBER)
    assert (episode.is_judged, episode.is_success) == (True, False)


@pytest.mark.parametrize("is_prompt_new", [False, True])
def test_another_try_gives_the_model_no_second_chance(is_prompt_new, play_each_way):
    replies, clock = iter(["prose", "1", "1"]), itertools.count()

    async def flow(task):
        return float(await ask(task, [{"role": "user", "content": f"At {next(clock) * is_prompt_new}"}]))

    (episode,), _ = play_each_way(flow, lambda _: next(replies), tries=3)
    assert (episode.ending, episode.reward, episode.steps[0].reply) == ("Error", 0, "prose")


@pytest.mark.parametrize("error", [RuntimeError, ConnectionResetError])
def test_fault_that_passes_is_tried_again_with_the_same_reply(error, play_each_way):
    replies, faults = iter(["2", "5"]), [error()]

    async def flow(task):
        reply = await ask(task, HI)
        if faults:
            raise faults.pop()
        return float(reply)

    (episode,), prompts = play_each_way(flow, lambda _: next(replies), tries=2)
    assert (episode.ending, episode.reward, episode.tries, len(prompts)) == ("Done", 2, 2, 1)


def test_outage_and_an_error_before_any_reply_are_no_wrong_answers(play_each_way):
    async def flow(task):
        if task.row["id"] == 0:
            raise KeyError("no such row")
        await ask(task, HI)
        if task.row["id"] == 1:
            raise ConnectionRefusedError
        if task.row["id"] == 2:
            raise ExceptionGroup("tools", [ConnectionResetError()])
        return await task.grade("away") or 0

    episodes, _ = play_each_way(flow, rows=[{"id": n} for n in range(4)], rewards=STRICT)
    assert [each.blame for each in episodes] == ["task", "service", "service", "service"]
    assert {(each.is_judged, each.reward) for each in as_group(episodes)} == {(False, None)}


def episode(group, *rewards, flaw=None):
    steps = [Turn([], [1], False, "", [1], [0.0], reward=reward) for reward in rewards]
    return Episode("task", "tag", group, 0, [Trajectory("agent", steps, sum(rewards), flaw)], "Done")


@pytest.mark.parametrize("how", ["Trajectory", "PerStep"])
def test_lone_survivor_gets_no_advantage(how):
    lost = Episode("task", "tag", 0, 0, [], "Error", error="away", blame="service")
    assert advantages([episode(0, 5, 1), lost], credit=how) == [[0, 0], []]


def test_failure_pays_neither_step_by_step_nor_over_the_batch():
    by_step = advantages([episode(0, -1, 2), episode(0, 0, flaw="failed")], credit="PerStep")
    over_batch = advantages([episode(0, -1), episode(0, -3), episode(1, 0, flaw="failed")], over="Batch")
    assert (by_step[1], over_batch[2] == over_batch[1]) == ([0], True)
