"""The weights that correct for a real vLLM's probabilities, and the check of its first batch."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from episodes.players import lake_manifest
from support.local import condition, metrics_of, status_of, train
from support.runs import ROOT, tiny_manifest
from support.tiny_model import write_tiny_model
from support.vllm import (
    BIN,
    WEIGHT,
    assert_only_stale_batches_are_out_of_sync,
    spied_sidecar,
    steps_out_of_sync,
    train_colocated,
)

pytestmark = pytest.mark.vllm

PATH = {"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)]), "PYTHONPATH": str(ROOT / "tests")}
LETTERS = [{"name": "custom", "function": "support.own_rewards:letter_share"}]
FILTERS = {"temperature": 0.6, "topP": 0.9, "topK": 8, "minP": 0.05, "repetitionPenalty": 1.1}
NEAR_ONE = pytest.approx(1, abs=0.05)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model with favourite tokens, as a trained one has. Its end token is not among them."""
    folder = write_tiny_model(tmp_path_factory.mktemp("talker"), tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.lm_head.weight *= 12
        model.lm_head.weight[model.config.eos_token_id] = 0
    model.save_pretrained(folder)
    return folder


def test_long_answers_under_top_p_keep_their_weight(tmp_path, talker):
    rollout = spied_sidecar() | {"topP": 0.8, "maxCompletionTokens": 256}
    document = tiny_manifest(
        talker, rewards=LETTERS, rollout=rollout, training={"maxSteps": 2, "learningRate": 1e-3}
    )
    rows = metrics_of(train(tmp_path, document, env=PATH))
    assert [row["completions/mean_length"] for row in rows] == [256, 256]
    assert [row[WEIGHT] for row in rows] == [NEAR_ONE] * 2
    assert (steps_out_of_sync(rows), min(row["grad_norm"] for row in rows) > 0.01) == ([], True)


def test_vllm_that_computes_another_model_stops_the_run_before_its_first_update(tmp_path, talker):
    """No completion gets a pass here: all are cut off and masked, and their rewards are equal."""
    rollout = spied_sidecar() | {"topP": 0.8}
    rollout["sidecar"]["args"].append('--hf-overrides={"rms_norm_eps": 0.01}')
    document = tiny_manifest(
        talker,
        rollout=rollout,
        rewards=[{"name": "format", "pattern": "never"}],
        algorithm={"maskTruncated": True},
        restarts={"limit": 2, "backoffSeconds": 0},
    )
    folder = train(tmp_path, document, env=PATH, exits=1)
    failed = condition(status := status_of(folder), "Failed")
    assert (failed["reason"], status["restarts"]) == ("SamplerMismatch", 0)
    assert "spec.rollout.sidecar.args" in failed["message"]
    assert not list(folder.glob("checkpoints/step-*"))


@pytest.mark.acceptance
def test_overlap_under_filters_weighs_tokens_by_the_update_alone(tmp_path, talker):
    document = tiny_manifest(
        talker,
        rewards=LETTERS,
        rollout=spied_sidecar() | FILTERS | {"overlap": True, "maxCompletionTokens": 64},
        algorithm={"iterations": 2},
        training={"maxSteps": 6, "learningRate": 1e-4, "lora": {"rank": 4, "dropout": 0.3}},
    )
    rows = [row for row in metrics_of(train(tmp_path, document, env=PATH)) if "reward" in row]
    assert [row[WEIGHT] for row in rows] == [NEAR_ONE] * 3
    assert_only_stale_batches_are_out_of_sync(rows, 2)


@pytest.mark.acceptance
def test_episodes_under_filters_keep_their_weight(tmp_path, player):
    document = lake_manifest(player, rollout=spied_sidecar() | FILTERS, episodes={"groups": 4})
    rows = metrics_of(train(tmp_path, document, env=PATH))
    weights = [row[WEIGHT] for row in rows if row["update/trained_share"]]
    assert (len(weights) > 1, weights, steps_out_of_sync(rows)) == (True, [NEAR_ONE] * len(weights), [])


@pytest.mark.acceptance
def test_colocated_vllm_in_bfloat16_under_filters_keeps_its_weights_and_resumes(tmp_path, talker):
    def trained(name, steps, **spec):
        document = tiny_manifest(
            talker,
            model={"dtype": "bfloat16"},
            rewards=LETTERS,
            rollout={"engine": "Colocated", "maxCompletionTokens": 64} | FILTERS,
            training={"maxSteps": steps, "lora": {"rank": 4}},
            update={"packed": False},
            trainerArgs={"off_policy_mask_threshold": 0.5},
            **spec,
        )
        return train_colocated(tmp_path / name, document, PATH)

    first = trained("first", 2)
    rows = [*metrics_of(first), *metrics_of(trained("second", 4, resumeFrom={"folder": str(first)}))]
    assert {row["step"]: row[WEIGHT] for row in rows} == dict.fromkeys((1, 2, 3, 4), NEAR_ONE)
