"""Training on several sources at once."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pandas
import pytest
import torch

from grpo_api.pins import Pin, write_pin
from grpo_trainer.core.errors import RunFailure, Terminated
from grpo_trainer.episodes import traces
from grpo_trainer.orchestrator.task_order import Stock, TaskOrder
from grpo_trainer.runtime.pinning import as_trained
from grpo_trainer.storage import trace_files
from orchestrator.mixtures import LAKE, mixture_manifest, numbered
from support.in_process import train_manifest
from support.local import distance, metrics_of, weights_of
from support.runs import ROOT, make_spec, rows_file

IN_ORDER = {"trainerArgs": {"shuffle_dataset": False}, "training": {"scheduler": "constant"}}


def table_of(run_dir):
    return pandas.concat(map(pandas.read_parquet, sorted(run_dir.glob("completions/*.parquet"))))


def prompts_of(run_dir, source):
    """One for each group, in the order of training."""
    table = table_of(run_dir)
    return [int(prompt[-1]["content"]) for prompt in table[table["source"] == source]["prompt"][::2]]


def two_sources(folder):
    always = [{"name": "format", "alias": "always", "pattern": ".*", "weight": 5}]
    small = numbered(folder, "small", 100, 3, rewards=always, maxCompletionTokens=2)
    return numbered(folder, "large", 0, 20, weight=3), small


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("mixture")
    document = mixture_manifest(tiny_model, *two_sources(folder), **IN_ORDER)
    return folder / "run", train_manifest(folder / "run", document)


def test_shares_hold_and_a_source_smaller_than_a_batch_starts_again(trained):
    assert prompts_of(trained[0], "large") == list(range(12))
    assert prompts_of(trained[0], "small") == [100, 101, 102, 100]
    assert {row["sources/small/share"] for row in metrics_of(trained[0])} == {0.25}


def test_each_source_has_its_own_rewards_and_limit(trained):
    for row in metrics_of(trained[0]):
        assert (row["sources/small/reward"], row["sources/small/rewards/always/mean"]) == (5, 1)
        assert row["sources/large/reward"] == row["sources/large/rewards/large/mean"]
        assert row["reward"] == pytest.approx(0.75 * row["sources/large/reward"] + 0.25 * 5)
        assert row["sources/small/completions/max_length"] <= 2 < row["sources/large/completions/max_length"]


def test_samples_come_from_every_source_and_say_which(trained):
    rows = map(json.loads, (trained[0] / "samples.jsonl").read_text().splitlines())
    found = Counter((row["source"], *row["rewards"]) for row in rows if row["step"] == 1)
    assert found == {("large", "large"): 2, ("small", "always"): 2}


def test_mixture_of_one_source_need_not_fill_a_batch():
    order = TaskOrder([Stock(3)], per_batch=4, seed=0, is_shuffled=False)
    assert [task.index for batch in range(2) for task in order.draw(batch)] == [0, 1, 2, 0, 1, 2, 0, 1]


def test_source_that_cannot_be_read_is_named(tmp_path, tiny_model):
    large, small = two_sources(tmp_path)
    small["dataset"]["promptColumn"] = "problem"
    with pytest.raises(RunFailure, match=r"^Source small: .*spec\.mixture\[1\]\.dataset\.promptColumn"):
        train_manifest(tmp_path / "run", mixture_manifest(tiny_model, large, small))


def test_changed_file_of_a_source_is_refused(tmp_path, tiny_model):
    document = mixture_manifest(tiny_model, *two_sources(tmp_path), training={"maxSteps": 1})
    train_manifest(tmp_path / "run", document)
    numbered(tmp_path, "small", 200, 3)
    with pytest.raises(RunFailure, match=r"source small: .*small\.jsonl has other contents"):
        train_manifest(tmp_path / "run", document, attempt=2)


def test_each_source_on_the_hub_is_read_at_its_own_commit(tmp_path):
    sources = [each | {"dataset": {"name": f"org/{each['name']}"}} for each in two_sources(tmp_path)]
    for name, digit in {"large": "a", "small": "b"}.items():
        write_pin(tmp_path, f"dataset-{name}", Pin(source=f"org/{name}", commit=digit * 40))
    spec = as_trained(make_spec(dataset=None, rewards=None, mixture=sources), tmp_path)
    assert [each.dataset.revision for each in spec.mixture] == ["a" * 40, "b" * 40]


@pytest.mark.slow
def test_another_run_of_the_same_mixture_goes_on_where_each_source_stood(tmp_path, tiny_model, trained):
    start = {"folder": str(trained[0]), "step": 2}
    document = mixture_manifest(tiny_model, *two_sources(tmp_path), resumeFrom=start, **IN_ORDER)
    assert distance(train_manifest(tmp_path / "run", document), trained[1]) == 0
    assert prompts_of(tmp_path / "run", "small") == [102, 100]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["order", "weight", "rows", "one more"])
def test_another_mixture_starts_every_source_at_its_start(tmp_path, tiny_model, trained, change):
    large, small = two_sources(tmp_path)
    if change == "rows":
        numbered(tmp_path, "small", 100, 4)
    sources = {
        "order": [small, large],
        "weight": [large | {"weight": 1}, small],
        "one more": [large, small, numbered(tmp_path, "third", 200, 5)],
    }.get(change, [large, small])
    start = {"folder": str(trained[0]), "step": 2}
    train_manifest(tmp_path / "run", mixture_manifest(tiny_model, *sources, resumeFrom=start, **IN_ORDER))
    assert [prompts_of(tmp_path / "run", name)[0] for name in ("large", "small")] == [0, 100]


@pytest.mark.slow
def test_dynamic_sampling_fills_a_gap_from_its_own_source(tmp_path, tiny_model):
    def source(name, useful):
        rows = [{"prompt": str(at), "useful": each} for at, each in enumerate(useful)]
        reward = {"name": "custom", "function": "support.own_rewards:by_row"}
        return {
            "name": name,
            "dataset": {"path": rows_file(tmp_path, rows, f"{name}.jsonl")},
            "rewards": [reward],
        }

    sources = source("easy", [True] * 4), source("patchy", [False, False, True, True])
    algorithm = {"generations": 2, "dynamicSampling": {"maxRounds": 8}}
    train_manifest(tmp_path / "run", mixture_manifest(tiny_model, *sources, algorithm=algorithm, **IN_ORDER))
    patchy = prompts_of(tmp_path / "run", "patchy")
    assert (len(patchy), set(patchy)) == (8, {2, 3})
    assert metrics_of(tmp_path / "run")[0]["sampling/extra_rounds"] > 0


def with_episodes(folder, model_dir, **spec):
    """A batch has 3 groups, so one of the 4 sources sits each out."""
    flow = numbered(folder, "flow", 100, 3, workflow={"name": "single_turn"}, maxCompletionTokens=3)
    sources = (
        numbered(folder, "sums", 0, 5),
        LAKE,
        flow,
        numbered(folder, "short", 50, 1, maxCompletionTokens=1),
    )
    return mixture_manifest(model_dir, *sources, **{"episodes": {"groups": 3}} | spec)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"episodes": {"groups": 3, "advantages": {"credit": "PerStep"}}},
        {"algorithm": {"generations": 2, "maskTruncated": True, "beta": 0.1}, "update": {"packed": False}},
    ],
)
def test_answers_train_together_with_an_environment_and_a_workflow(tmp_path, player, spec):
    train_manifest(tmp_path / "run", with_episodes(tmp_path, player, **spec))
    longest = Counter()
    for file in trace_files.by_step(tmp_path / "run").values():
        for episode in traces.read_episodes(file):
            longest[episode.tag] = max(longest[episode.tag], *(len(t.completion_ids) for t in episode.steps))
    assert longest == {"answer": 8, "frozen_lake": 2, "single_turn": 3}
    assert Counter(table_of(tmp_path / "run")["source"]) == dict.fromkeys(
        ("sums", "lake", "flow", "short"), 6
    )
    assert "sources/lake/episodes/success" in metrics_of(tmp_path / "run")[0]


@pytest.mark.slow
def test_stopped_run_resumes_to_the_same_weights(tmp_path, player):
    document = with_episodes(tmp_path, player, training={"maxSteps": 6}, checkpoints={"every": 6})
    stopped = tmp_path / "stopped"

    def stop_in_fourth_batch(module, inputs):
        if (
            isinstance(module, torch.nn.Embedding)
            and (stopped / "completions/completions_00003.parquet").exists()
        ):
            os.kill(os.getpid(), signal.SIGTERM)

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(stop_in_fourth_batch),
        pytest.raises(Terminated),
    ):
        train_manifest(stopped, document)
    assert len(metrics_of(stopped)) == 3
    calm = train_manifest(tmp_path / "calm", document)
    assert distance(train_manifest(stopped, document, attempt=2), calm) == 0
    assert distance(weights_of(player), calm) > 0


@pytest.mark.acceptance
def test_two_ranks_train_when_each_lacks_some_sources(tmp_path, player):
    document = with_episodes(tmp_path, player, workers={"nodes": 2})
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rank = ["-m", "orchestrator.mixtures", tmp_path / "run", json.dumps(document)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, "--nproc-per-node=2", *rank]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    assert Counter(table_of(tmp_path / "run")["source"]) == dict.fromkeys(
        ("sums", "lake", "flow", "short"), 6
    )
    assert distance(weights_of(player), weights_of(max(tmp_path.glob("run/exports/step-*")))) > 0
