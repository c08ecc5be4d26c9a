"""What follows from the gap between vLLM's log-probabilities and the trainer's."""

import numpy as np
import pytest

from grpo_operator.resources import vllm
from grpo_trainer.learner.importance import excessive_gap, importance_weights, sampler_mismatch
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.runtime.failures import describe
from support.runs import make_spec

GPU = {"workers": {"gpus": 1}}


@pytest.mark.parametrize("engine", ["Sidecar", "Colocated"])
def test_rounding_alone_leaves_a_long_completion_its_weight(engine):
    spec = make_spec(**GPU, rollout={"engine": engine})
    mode = loss_config(spec).vllm_importance_sampling_mode
    gap_C = np.random.default_rng(0).normal(-(0.04**2) / 2, 0.04, 16384)
    assert importance_weights(gap_C, mode, None, 3).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [0.5, 1, 1.5, 2]),
        ("token_mask", [0, 1, 1.5, 0]),
        ("sequence_truncate", [2]),
        ("sequence_mask", [0]),
    ],
)
def test_each_mode_bounds_the_weights_and_passes_over_a_token_with_no_score(mode, expected):
    assert importance_weights(np.log([0.4, np.nan, 1.5, 8]), mode, 0.5, 2).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spec", "mode"),
    [
        ({}, "processed_logprobs"),
        ({"rollout": {"temperature": 0.6}}, "processed_logprobs"),
        ({"rollout": {"topP": 0.8}}, "raw_logprobs"),
        ({"rollout": {"topK": 20}}, "raw_logprobs"),
        ({"rollout": {"minP": 0.05}}, "raw_logprobs"),
        ({"rollout": {"repetitionPenalty": 0.9}}, "raw_logprobs"),
        ({"trainerArgs": {"generation_kwargs": {"presence_penalty": 1.5}}}, "raw_logprobs"),
    ],
)
def test_vllm_reports_probabilities_from_before_whatever_the_trainer_does_not_apply(spec, mode):
    assert f"--logprobs-mode={mode}" in vllm.policy_sidecar(make_spec(**GPU, **spec), "log")


def noise(size, count=2000):
    return np.random.default_rng(0).laplace(0, size, count)


GRAMMAR = {"trainerArgs": {"vllm_structured_outputs_regex": "[0-9]+"}}


@pytest.mark.parametrize(
    ("spec", "gaps", "stops"),
    [
        pytest.param({}, noise(0.06), False, id="bfloat16"),
        pytest.param({}, noise(0.3), True, id="another model"),
        pytest.param({"model": {"dtype": "float32"}}, noise(0.06), True, id="float32"),
        pytest.param({"rollout": {"temperature": 0.1}}, noise(0.6), False, id="cold"),
        pytest.param({"rollout": {"temperature": 0.1, "topP": 0.9}}, noise(0.6), True, id="cold and raw"),
        pytest.param({"rollout": {"maxLogprobGap": 0.5}}, noise(0.3), False, id="quantised"),
        pytest.param({}, np.append(noise(0.02, 30), 9999), False, id="one odd token"),
        pytest.param({}, np.append(noise(0.3), [np.nan, -np.inf]), True, id="some unscored"),
        pytest.param({}, np.full(5, np.nan), False, id="none scored"),
        pytest.param(GRAMMAR, -np.abs(noise(3)), False, id="grammar"),
        pytest.param(GRAMMAR, noise(3), True, id="grammar and another model"),
    ],
)
def test_only_a_gap_that_rounding_cannot_explain_stops_a_run(spec, gaps, stops):
    assert (excessive_gap(gaps, loss_config(make_spec(**GPU, **spec)).sampler) is not None) == stops


def test_mismatch_is_not_retried_and_names_the_limit():
    failure = describe(sampler_mismatch(0.42, 3, loss_config(make_spec(**GPU)).sampler), rank=0)
    assert (failure.reason, failure.is_retryable) == ("SamplerMismatch", False)
    assert all(part in failure.message for part in ("rank 3", "0.42", "0.15", "spec.rollout.maxLogprobGap"))
