"""Training on episodes, with a random model in this process."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from episodes import oracle
from episodes.players import batches_of, lake_manifest, sequences_of, solver_judge_manifest, workflow_manifest
from grpo_api.validation import parse_run
from grpo_trainer.core.errors import EpisodesFailed
from support.in_process import train_manifest
from support.local import distance, metrics_of, train
from support.runs import rows_file

pytestmark = pytest.mark.slow

CHAT = {"name": "custom", "function": "episodes.own:chat"}
CLIPPED = {"epsilon": 0.02, "epsilonHigh": 0.05}
PER_STEP = {"credit": "PerStep", "discount": 0.9}
CASES = {
    "token-mean": {"algorithm": {"loss": "dapo", "beta": 0.5, "kl": "low_var_kl"}},
    "token-mean by batch": {
        "algorithm": {"loss": "bnpo", "beta": 0.5, "kl": "mse"},
        "update": {"packed": False},
    },
    "seq-mean-token-mean": {
        "algorithm": {"loss": "grpo", "beta": 0.5, "kl": "kl"},
        "trainerArgs": {"delta": 1.1},
    },
    "seq-mean-token-sum": {"algorithm": {"loss": "luspo", "beta": 0.5, "kl": "abs"}},
    "seq-mean-token-sum-norm": {"algorithm": {"loss": "dr_grpo"}, "trainerArgs": {"entropy_coef": 0.5}},
    "turn scores": {"episodes": {"advantages": PER_STEP}},
    "filtered, in a window": {
        "episodes": {"filter": {"share": 0.5, "by": "EntropyStd"}},
        "environment": {"contextTurns": 1},
    },
}


def two_updates(document):
    document["spec"]["algorithm"] |= CLIPPED
    document["spec"]["episodes"] |= {"updates": 2}
    document["spec"]["training"] |= {"maxSteps": 2}
    return oracle.with_plain_descent(document)


@pytest.mark.parametrize("case", CASES)
def test_update_is_verls(case, player, tmp_path):
    train_manifest(tmp_path, document := two_updates(lake_manifest(player, **CASES[case])))
    assert oracle.difference(tmp_path, document) < 1e-4
    assert metrics_of(tmp_path)[1]["clip_ratio/region_mean"] > 0


def test_sequences_without_advantage_get_no_pass_and_still_count(player, tmp_path):
    spec = {"episodes": {"groups": 4, "advantages": {"credit": "PerStep"}}, "algorithm": {"loss": "grpo"}}
    train_manifest(tmp_path, document := two_updates(solver_judge_manifest(player, tmp_path, **spec)))
    first, second = metrics_of(tmp_path)
    assert (
        first["episodes/sequences"],
        0 < first["update/trained_share"] + second["update/trained_share"] < 2,
    ) == (48, True)
    assert oracle.difference(tmp_path, document) < 1e-4


@pytest.mark.acceptance
@pytest.mark.parametrize("sharding", ["DDP", "ZeRO3"])
def test_two_ranks_share_a_batch_that_does_not_divide(sharding, player, tmp_path):
    spec = {"workers": {"nodes": 2}, "algorithm": {"generations": 3}, "episodes": {"groups": 3}}
    document = two_updates(lake_manifest(player, **spec, training={"sharding": sharding}))
    assert oracle.difference(train(tmp_path, document), document) < 1e-4


@pytest.mark.parametrize("kind", ["environment", "workflow"])
def test_loss_mask_marks_exactly_the_tokens_that_were_sampled(kind, player, tmp_path):
    spec = {"training": {"maxSteps": 1}}
    document = (
        lake_manifest(player, **spec) if kind == "environment" else workflow_manifest(player, CHAT, **spec)
    )
    train_manifest(tmp_path, document)
    (batch,), model = batches_of(tmp_path).values(), AutoModelForCausalLM.from_pretrained(player)
    rows, tokenizer = (
        sequences_of(batch, parse_run(document, "").spec),
        AutoTokenizer.from_pretrained(player),
    )
    for episode, row in zip(batch, rows, strict=True):
        own, ids = torch.tensor(row.loss_mask).bool(), torch.tensor(row.completion_ids)
        assert ids[own].tolist() == [token for step in episode.steps for token in step.completion_ids]
        # The sampler saw what the trainer sees, or its probabilities would be others.
        logits = model(torch.tensor([[*row.prompt_ids, *ids]])).logits[0, len(row.prompt_ids) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ids)), ids][own].tolist()
        assert [value for step in episode.steps for value in step.logprobs] == pytest.approx(
            expected, abs=1e-4
        )
    sampled = [step.completion_ids for episode in batch for step in episode.steps]
    assert (
        len(sampled) > len(rows),
        any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in sampled),
    ) == (True, True)


@pytest.mark.parametrize("kind", ["environment", "workflow"])
def test_resumed_run_ends_with_the_same_weights_and_traces(kind, player, tmp_path):
    spec = {
        "algorithm": {"iterations": 2, "dynamicSampling": {"maxRounds": 1, "needs": "MixedSuccess"}},
        "episodes": {"keepTraces": 2},
        "checkpoints": {"keep": 3},
        "training": {"maxSteps": 6, "lora": {"rank": 2}},
    }
    rows = {"path": rows_file(tmp_path, [{"prompt": f"Say {n}"} for n in range(5)])}
    document = (
        lake_manifest(player, **spec)
        if kind == "environment"
        else workflow_manifest(player, CHAT, **spec, dataset=rows)
    )
    whole = train_manifest(first := tmp_path / "whole", document)
    shutil.copytree(first, second := tmp_path / "resumed")
    for lost in (*second.glob("checkpoints/step-*[46]"), *second.glob("exports/step-*[46]")):
        shutil.rmtree(lost)
    (second / "exported.json").unlink()
    assert distance(train_manifest(second, document, attempt=2), whole) == 0
    tasks = [
        {step: [each.task for each in batch] for step, batch in batches_of(run).items()}
        for run in (first, second)
    ]
    assert (list(tasks[0]), tasks[0]) == ([3, 5], tasks[1])
    assert [row["attempt"] for row in metrics_of(second)] == [1, 1, 2, 2, 2, 2]


def test_rejection_sampling_replaces_groups_that_all_succeed_or_all_fail(player, tmp_path):
    algorithm = {"dynamicSampling": {"maxRounds": 20, "needs": "MixedSuccess"}}
    train_manifest(
        tmp_path, lake_manifest(player, algorithm=algorithm, episodes={"groups": 4}, training={"maxSteps": 1})
    )
    (row,), (batch,) = metrics_of(tmp_path), batches_of(tmp_path).values()
    mixed = [len({each.is_success for each in batch[at : at + 4]}) == 2 for at in range(0, len(batch), 4)]
    assert (row["sampling/extra_rounds"], row["episodes/sequences"]) == (len(batch) / 16 - 1, 16)
    assert (sum(mixed[:-4]) < 4 <= sum(mixed), len(batch) > 16) == (True, True)
    assert len({each.task for each in batch}) == len(mixed)


def test_failed_episodes_are_counted_and_only_batch_after_batch_of_them_ends_the_attempt(player, tmp_path):
    def document(*troubles):
        rows = {"path": rows_file(tmp_path, [{"trouble": each} for each in troubles])}
        own = {"dataset": rows, "training": {"maxSteps": 3}, "logging": {"completions": True}}
        return workflow_manifest(player, {"name": "custom", "function": "episodes.own:troubled"}, **own)

    train_manifest(tmp_path / "some", document("raise", "fine"))
    counted = {
        (r["grading/failed_episodes"], r["grading/retries"], r["endings/error"])
        for r in metrics_of(tmp_path / "some")
    }
    assert counted == {(4, 8, 0.5)}
    assert (
        "[agent]" in json.loads((tmp_path / "some/samples.jsonl").read_text().splitlines()[0])["completion"]
    )
    with pytest.raises(EpisodesFailed, match=r"last 3 batches.*no such tool.*own\.py"):
        train_manifest(tmp_path / "all", document("raise", "raise"))
