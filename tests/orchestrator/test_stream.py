"""Batches from groups that are played ahead of training."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from episodes.players import batches_of, lake_manifest
from grpo_trainer.core.errors import RewardError, SidecarError
from orchestrator.mixtures import LAKE, mixture_manifest, numbered
from orchestrator.streams import (
    Engine,
    drive,
    holding_first_group,
    overlap,
    stopping_while_first_group_is_due,
)
from support.local import eventually
from support.runs import ROOT, merged, rows_file, tiny_manifest

EACH_ONCE = Counter({str(number): 2 for number in range(24)})


@pytest.fixture
def answers(tmp_path, tiny_model):
    """Makes a manifest of one epoch: six batches of four groups of two."""

    def answers(rollout, useful=lambda number: True, **spec):
        rows = [{"prompt": str(n), "useful": useful(n), "fails": True} for n in range(24)]
        least = {"dataset": {"path": rows_file(tmp_path, rows)}, "rollout": rollout}
        document = tiny_manifest(tiny_model, **least, algorithm={"generations": 2}, training={"maxSteps": 6})
        return merged(document, {"spec": spec})

    return answers


def own_reward(name):
    return [{"name": "custom", "function": f"support.own_rewards:{name}"}]


def trained(*runs):
    return Counter(prompt for run in runs for batch in run.prompts for prompt in batch)


def column(run, name):
    return [row[name] for row in run.metrics]


@pytest.mark.parametrize("bound", [1, 3])
def test_late_group_is_trained_at_the_bound_and_its_tokens_keep_their_versions(tmp_path, answers, bound):
    engine = Engine(holding_first_group(until_version=bound))
    run = drive(tmp_path / "run", answers(overlap(bound), trainerArgs={"shuffle_dataset": False}), engine)
    assert (trained(run), len(engine.requests), engine.is_open) == (EACH_ONCE, 48, False)
    assert "0" in run.prompts[bound]
    assert column(run, "sampling/staleness")[bound] == max(column(run, "sampling/staleness")) == bound
    assert 0 < run.metrics[bound]["sampling/mean_staleness"] < bound
    assert column(run, "samplers/ready") == [1] * 6


def test_sampling_goes_on_between_batches_and_only_current_tokens_probe_the_sampler(tmp_path, answers):
    engine = Engine()
    run = drive(
        tmp_path / "run",
        answers(overlap(1)),
        engine,
        between=lambda step: eventually(lambda: engine.answered == min(step + 1, 6) * 8, pause=0.002),
    )
    assert (column(run, "sampling/mean_staleness"), run.probes) == ([0, 1, 1, 1, 1, 1], [8, 0, 0, 0, 0, 0])
    assert [seconds > 0 for seconds in column(run, "sampling/overlapped_seconds")[:3:2]] == [False, True]


@pytest.mark.parametrize("later", [overlap(3), overlap(1), {}], ids=["same", "lower", "lockstep"])
def test_resumed_run_trains_on_every_prompt_that_was_left_with_new_seeds(tmp_path, answers, later):
    engines = Engine(holding_first_group(until_version=3)), Engine(), Engine()
    first = drive(tmp_path / "1", answers(overlap(3)), engines[0], until=2)
    second = drive(tmp_path / "2", answers(later), engines[1], until=3, resumes=(tmp_path / "1", 2))
    third = drive(tmp_path / "3", answers(later), engines[2], resumes=(tmp_path / "2", 3))
    assert trained(first, second, third) == EACH_ONCE
    seeds = [request.seed for engine in engines for request in engine.requests]
    assert len(set(seeds)) == len(seeds)


def test_batch_that_a_checkpoint_cuts_is_played_again_as_it_was(tmp_path, answers):
    document = answers(overlap(2), algorithm={"iterations": 2}, training={"maxSteps": 12})
    first = drive(tmp_path / "1", document, Engine(holding_first_group(until_version=4)), until=3)
    waits = iter(range(200))
    engine = Engine(lambda _, request: request.group == 0 and next(waits, None) is not None)
    second = drive(tmp_path / "2", document, engine, resumes=(tmp_path / "1", 3))
    assert sorted(second.prompts[0]) == sorted(first.prompts[1])
    assert trained(first, second) - Counter(first.prompts[1]) == EACH_ONCE
    assert second.metrics[0]["sampling/late_wait_seconds"] > 0


def test_sigterm_ends_the_wait_for_a_late_group_and_loses_no_prompt(tmp_path, answers):
    engine = Engine(stopping_while_first_group_is_due(2))
    first = drive(tmp_path / "1", answers(overlap(2)), engine)
    assert (first.has_stopped, len(first.prompts), engine.is_open) == (True, 2, False)
    second = drive(tmp_path / "2", answers(overlap(2)), Engine(), resumes=(tmp_path / "1", 2))
    assert trained(first, second) == EACH_ONCE


def test_run_in_lock_step_stops_though_no_token_comes(tmp_path, answers):
    driven = drive(tmp_path, answers({"engine": "Sidecar"}), Engine(stopping_while_first_group_is_due(0)))
    assert (driven.has_stopped, driven.prompts) == (True, [])


def test_failure_of_the_sampler_is_raised_by_the_next_batch(tmp_path, answers):
    def fail(engine, request):
        if request.group == 9:
            raise SidecarError("It is gone.")

    with pytest.raises(SidecarError, match="It is gone"):
        drive(tmp_path / "run", answers(overlap(2)), Engine(fail))


def test_reward_that_always_fails_ends_the_run(tmp_path, answers):
    with pytest.raises(RewardError, match=r"3 batches in a row.*no such jar"):
        drive(tmp_path / "run", answers(overlap(4), rewards=own_reward("failing_on_some")), Engine())


def test_spares_replace_useless_groups_and_rewards_still_log(tmp_path, answers):
    import pandas

    spec = {
        "rewards": own_reward("by_row"),
        "algorithm": {"dynamicSampling": {"maxRounds": 32, "memory": {"groups": 1, "chance": 0.05}}},
        "logging": {"completions": True},
    }
    engine = Engine()
    run = drive(tmp_path / "run", answers(overlap(2), lambda number: number % 3 == 0, **spec), engine)
    assert {int(prompt) % 3 for prompt in trained(run)} == {0}
    assert sum(column(run, "sampling/extra_rounds")) * 8 == len(engine.requests) - 48 > 0
    for row in run.metrics:
        assert row["reward"] == pytest.approx(0.5 * (1 - row["sampling/equal_groups"]))
        assert row["batches"] >= 1
    assert 0 < run.metrics[-1]["sampling/prompts_set_aside"] <= 16
    assert list(pandas.read_parquet(tmp_path / "run/completions")["useful"]) == [True] * 48


def test_spares_stop_at_their_limit(tmp_path, answers):
    spec = {"rewards": own_reward("by_row"), "algorithm": {"dynamicSampling": {"maxRounds": 2}}}
    engine = Engine()
    run = drive(tmp_path / "run", answers(overlap(2), lambda _: False, **spec), engine)
    assert (len(engine.requests), column(run, "frac_reward_zero_std")) == (48 * 3, [1] * 6)


def test_episodes_share_one_pool_and_their_traces_keep_each_tokens_version(tmp_path, player):
    episodes = {"groups": 2, "maxConcurrent": 6, "keepTraces": 10}
    document = lake_manifest(player, rollout=overlap(2), episodes=episodes, training={"maxSteps": 6})
    engine = Engine(holding_first_group(until_version=2))
    drive(tmp_path / "run", document, engine)
    traces = batches_of(tmp_path / "run")
    tasks = Counter((each.task, each.group) for batch in traces.values() for each in batch)
    assert (list(tasks.values()), len({task for task, _ in tasks})) == ([4] * 12, 12)
    assert 4 < engine.most_at_once <= 6
    late = [each for each in traces[3] if each.group == 0]
    assert [(each.policy_version, list(each.steps[0].tokens_by_version())) for each in late] == [
        (0, [(0, 1), (2, 1)])
    ] * 4
    assert {turn.policy_version for each in late for turn in each.steps[1:]} == {2}


def mixture(folder, model_dir, **spec):
    sources = numbered(folder, "sums", 0, 18, weight=3), LAKE
    least = {"rollout": overlap(2), "episodes": {"groups": 4}, "training": {"maxSteps": 6}}
    return mixture_manifest(model_dir, *sources, **least | spec)


def test_mixture_keeps_its_shares_over_the_run_also_with_spares(tmp_path, player):
    algorithm = {"generations": 2, "dynamicSampling": {"maxRounds": 1}}
    run = drive(tmp_path / "run", mixture(tmp_path, player, algorithm=algorithm), Engine())
    assert sum(row.get("sources/lake/share", 0) for row in run.metrics) == 6 / 4
    assert any(column(run, "sampling/extra_rounds"))


@pytest.mark.slow
def test_two_ranks_play_whole_groups_stop_together_and_resume(tmp_path, player):
    document = mixture(tmp_path, player, workers={"nodes": 2})
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "orchestrator.streams", tmp_path, json.dumps(document)]
    subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300
    )
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert [(first["has_stopped"], len(first["prompts"])) for first, _, _ in ranks] == [(True, 2)] * 2
    assert [groups for _, _, groups in ranks] == [list(range(0, 16, 2)), list(range(1, 16, 2))]
    prompts = Counter(
        prompt for rank in ranks for run in rank[:2] for each in run["prompts"] for prompt in each
    )
    assert {key: count for key, count in prompts.items() if key.isdigit()} == {str(n): 2 for n in range(18)}
    rewards = [[row["reward"] for row in second["metrics"]] for _, second, _ in ranks]
    assert rewards[0] == rewards[1]
