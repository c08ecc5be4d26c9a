"""Which groups a run keeps as samples, and what it notes of each completion."""

import json
from dataclasses import replace

import pandas
import pytest

from grpo_cli.report.samples import read_samples
from grpo_trainer.core.episode import Episode, Trajectory, Turn
from grpo_trainer.orchestrator.sample_groups import choose
from orchestrator.mixtures import LAKE, mixture_manifest, numbered
from support.in_process import train_manifest
from support.runs import rows_file, tiny_manifest

TURN = Turn([], range(2), False, "", range(3), (), False, None)


def episode(*rewards):
    """It has a role for each reward."""
    trajectories = [Trajectory(f"role{at}", [TURN], reward) for at, reward in enumerate(rewards)]
    return Episode("task", "tag", 0, 0, trajectories, "Done")


def chosen_of(*groups, sources=None):
    episodes = [list(map(episode, group)) for group in groups]
    return choose(episodes, sources or [""] * len(groups), [None] * sum(map(len, groups)))


def rows_of(run_dir):
    return list(map(json.loads, (run_dir / "samples.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    ("groups", "sources", "kept"),
    [
        ([(1, 1), (0, 1), (0, 0), (1, 0), (0, 9)], None, [1, 3]),
        ([(1, 1), (0, 0), (0, 1)], None, [0, 2]),
        ([(None, None), (1, None), (0, 0), (1, 1)], None, [1, 2]),
        ([(None, None)], None, []),
        ([(1, 1), (0, 1), (0, 1), (0, 0)], "aaab", [1, 3]),
    ],
)
def test_whole_groups_of_every_source_are_kept_and_unequal_rewards_come_first(groups, sources, kept):
    chosen = chosen_of(*groups, sources=sources)
    assert [each.position for each in chosen] == [2 * group + at for group in kept for at in (0, 1)]
    assert [each.facts["group"] for each in chosen[::2]] == kept


def test_large_group_keeps_eight_with_its_best_and_its_worst():
    chosen = chosen_of([None] * 9 + [0] * 20 + [1, -1] + [0] * 33)
    assert sorted(each.facts["total"] for each in chosen) == [-1, 0, 0, 0, 0, 0, 0, 1]
    assert {each.facts["groupSize"] for each in chosen} == {64}


def test_episode_has_the_rewards_of_its_roles_and_functions_and_the_range_of_its_advantages():
    played = replace(episode(0.25, 1), metrics={"rewards/format": 0.5, "moves": 7})
    varied, even, untrained = choose([[played] * 3], [""], [[[-1.0], [0.5]], [[2.0], [2.0]], None])
    assert varied.rewards == {"role0": 0.25, "role1": 1, "format": 0.5}
    assert (varied.facts["advantageRange"], even.facts["advantage"]) == ([-1, 0.5], 2)
    assert not {"advantage", "advantageRange"} & untrained.facts.keys()
    assert (even.facts["total"], even.facts["turns"], even.facts["tokens"]) == (1, 2, 6)


def test_samples_agree_with_the_table_of_all_completions_and_hide_secrets(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "opensesame7")
    path = rows_file(tmp_path, [{"prompt": f"{number} opensesame7"} for number in range(8)])
    rewards = [{"name": "format", "pattern": "[a-zA-Z].*", "weight": 3}]
    spec = {"dataset": {"path": path}, "rewards": rewards, "logging": {"completions": True}}
    train_manifest(run_dir := tmp_path / "run", tiny_manifest(tiny_model, **spec))
    rows = rows_of(run_dir)
    table = pandas.concat(map(pandas.read_parquet, sorted(run_dir.glob("completions/*.parquet"))))
    assert [(row["completion"], row["total"], row["advantage"]) for row in rows] == [
        (each.completion[0]["content"], 3 * each.format, each.advantage) for each in table.itertuples()
    ]
    assert any(row["advantage"] for row in rows)
    assert {row["prompt"][2:] for row in rows} == {"***"}
    assert [len(group.samples) for group in read_samples(run_dir)[4]] == [4, 4]


def test_episodes_in_a_mixture_are_kept_in_groups_too(tmp_path, tiny_model):
    document = mixture_manifest(tiny_model, numbered(tmp_path, "sums", 0, 8), LAKE, training={"maxSteps": 1})
    train_manifest(tmp_path / "run", document)
    groups = {group.source: group for group in read_samples(tmp_path / "run")[1]}
    assert {name: len(group.samples) for name, group in groups.items()} == {"sums": 2, "lake": 2}
    for sample in groups["lake"].samples:
        assert (sample.total, sample.turns) == (sample.rewards["episode"], 2)
        assert sample.advantages
