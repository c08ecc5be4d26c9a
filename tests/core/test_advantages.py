"""Advantages, against values worked out by hand."""

import math

import pytest

from episodes.players import LAKE, sequences_of
from grpo_api.episodes import Advantages, GroupFilter
from grpo_trainer.core.advantages import credit, normalized, returns
from grpo_trainer.core.episode import Episode, Trajectory, Turn
from grpo_trainer.core.filters import filtered, grouped
from grpo_trainer.episodes.metrics import of_batch
from support.runs import make_spec


def trajectory(rewards, role="agent", entropy=None, is_cut=False):
    """Takes a number for the whole, or one for each step."""
    each = rewards if isinstance(rewards, list) else [None]
    steps = [Turn([], [7], at > 0, "", [8, 9], [-1, -2], is_cut, entropy, r) for at, r in enumerate(each)]
    return Trajectory(role, steps, sum(rewards) if isinstance(rewards, list) else rewards)


def episode(*trajectories, group=0, tag="a", ending="Done"):
    return Episode("task", tag, group, 0, list(trajectories), ending)


def flat(episodes, **settings):
    return [
        value for of_one in credit(episodes, Advantages(**settings)) for steps in of_one for value in steps
    ]


def sequences(batch, **settings):
    spec = make_spec(**{"workflow": {"name": "single_turn"}} | settings)
    return sequences_of(batch, spec)


@pytest.mark.parametrize(
    ("method", "rewards", "expected"),
    [
        ("Identity", [1, 2, 6], [1, 2, 6]),
        ("Mean", [1, 2, 6], [-2, -1, 3]),
        ("MeanStd", [1, 2, 6], [-2 / math.sqrt(7), -1 / math.sqrt(7), 3 / math.sqrt(7)]),
        ("AsymClip", [16, *[0] * 15], [3, *[-0.25] * 15]),
        ("AsymClip", [0, *[16] * 15], [-1, *[0.25] * 15]),
        ("MeanStd", [0.1 + 0.2, 0.3], [0, 0]),
        ("MeanStd", [0.7], [0.7]),
    ],
)
def test_each_method(method, rewards, expected):
    assert normalized(rewards, method) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("over", "expected"),
    [("Group", [-1, 1, -1, 1, -3, 3]), ("Tag", [-3, -1, 1, 3, -3, 3]), ("Batch", [-5, -3, -1, 1, 1, 7])],
)
def test_rewards_are_compared_by_group_tag_or_batch(over, expected):
    rewards = [0, 2, 4, 6, 6, 12]
    batch = [episode(trajectory(r), group=at // 2, tag="aab"[at // 2]) for at, r in enumerate(rewards)]
    assert flat(batch, over=over, method="Mean") == expected


@pytest.mark.parametrize(("over", "share"), [("Group", 0.5), ("Batch", 0)])
def test_group_counts_as_without_signal_only_if_it_has_no_advantage(over, share):
    batch = [episode(trajectory(reward), group=at // 2) for at, reward in enumerate([0, 0, 0, 1])]
    assert of_batch(batch, batch, credit(batch, Advantages(over=over)))["frac_reward_zero_std"] == share


def test_bonus_is_of_raw_rewards_and_comes_before_the_discount():
    # With the bonus: 1, 0 - 0.5, 2 + 1. Then from the end: 3, -0.5 + 1.5, 1 + 0.5.
    assert returns(trajectory([1, 0, 2]), Advantages(credit="PerStep", bonus=0.5, discount=0.5)) == [
        1.5,
        1,
        3,
    ]
    assert returns(trajectory([1, 0, 2]), Advantages(credit="PerStep")) == [1, 0, 2]


def test_reward_for_a_whole_trajectory_reaches_every_step():
    whole = Trajectory("agent", trajectory(4).steps * 3, 4)
    assert returns(whole, Advantages(credit="PerStep")) == [4, 4, 4]
    assert returns(whole, Advantages(credit="PerStep", discount=0.5)) == [1, 2, 4]


def test_trajectories_of_unlike_lengths_per_step_and_broadcast():
    batch = [episode(trajectory(rewards)) for rewards in ([0, 1, 5], [3, 3], [0])]
    # By step: (0, 3, 0), (1, 3), and 5 alone. Whole: 6, 6 and 0.
    assert flat(batch, credit="PerStep", method="Mean") == [-1, -1, 5, 2, 1, -1]
    assert flat(batch, credit="Broadcast", method="Mean") == [2, 2, 2, 2, 2, -4]
    assert flat(batch, credit="Broadcast", method="Mean", divide_by_steps=True) == [*[2 / 3] * 3, 1, 1, -4]


def test_solver_judge_example_has_48_rows_in_groups_of_8_and_of_4():
    solvers, judges = [1, 0, 0, 0, 1, 0, 0, 0], [1, 0, 0, 0]
    batch = [
        episode(
            *(trajectory(reward * (task > 0), "solver") for reward in solvers[2 * at : 2 * at + 2]),
            trajectory(judges[at] * (task > 1), "judge"),
            group=task,
        )
        for task in range(4)
        for at in range(4)
    ]
    rows = sequences(batch, episodes={"advantages": {"credit": "PerStep"}})
    # Two of 8 right: mean 1/4, variance 3/14. One of 4: mean 1/4, standard deviation 1/2.
    right, wrong = 0.75 / math.sqrt(3 / 14), -0.25 / math.sqrt(3 / 14)
    solved = [right, wrong, 1.5, wrong, wrong, -0.5, right, wrong, -0.5, wrong, wrong, -0.5]
    misjudged = [0 if at % 3 == 2 else value for at, value in enumerate(solved)]
    assert [row.advantages[0] for row in rows] == pytest.approx(
        [*[0] * 12, *misjudged, *solved * 2], abs=1e-5
    )


def test_failed_episode_leaves_its_group_and_a_masked_one_stays_in_the_baseline():
    batch = [
        episode(trajectory(3)),
        episode(trajectory(0), ending="MaxTurns"),
        episode(trajectory(None), ending="Error"),
        episode(trajectory(0, is_cut=True)),
    ]
    settings = {"advantages": {"method": "Mean"}, "maskEndings": ["MaxTurns"]}
    assert [row.advantages[0] for row in sequences(batch, episodes=settings)] == [2, -1]
    rows = sequences(batch, episodes=settings, algorithm={"maskTruncated": True})
    assert [row.advantages[0] for row in rows] == [2]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, {2}),
        ({"share": 0.5}, {2, 1}),
        ({"share": 0.01, "keep": "Smallest"}, {0}),
        ({"by": "RewardMean"}, {0}),
        ({"by": "EntropyMean"}, {3}),
        ({"by": "EntropyStd"}, {1}),
        ({"share": 1}, {0, 1, 2, 3}),
    ],
)
def test_filter_ranks_groups_by_their_raw_values(settings, kept):
    groups = [[(9, 1), (9, 1)], [(0, 0), (2, 3)], [(0, 1), (5, 1)], [(0, 4), (1, 4)]]
    batch = [episode(trajectory(r, entropy=e), group=at) for at, group in enumerate(groups) for r, e in group]
    assert filtered(grouped(batch), GroupFilter(**settings)) == kept
    assert {row.group for row in sequences(batch, episodes={"filter": settings})} == kept


def test_turn_scores_weigh_each_turn_within_one_sequence():
    batch = [episode(trajectory([1, 3])), episode(trajectory([1, 1]))]
    own = {
        "dataset": None,
        "rewards": None,
        "workflow": None,
        "training": {"maxSteps": 1},
        "environment": LAKE,
    }
    first, _ = sequences(
        batch, **own, episodes={"advantages": {"credit": "PerStep", "method": "Identity", "discount": 1}}
    )
    assert (first.prompt_ids, first.completion_ids, first.loss_mask) == (
        [7],
        [8, 9, 7, 8, 9],
        [1, 1, 0, 1, 1],
    )
    assert (first.advantages, first.logprobs) == ([4, 4, 0, 3, 3], [-1, -2, 0, -1, -2])
