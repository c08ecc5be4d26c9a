"""A pool's server around a real vLLM, which gets new weights in the middle of its answers."""

import copy

import pytest
import torch

from grpo_api.contract import Env
from grpo_api.validation import parse_run
from grpo_operator.resources import vllm
from grpo_trainer.core.rollout import Request
from sampling.engines import pump_until
from sampling.pools import Pool, finish
from support.runs import tiny_manifest
from support.vllm import SYNCED, server_env

pytestmark = pytest.mark.vllm

TOKENS = 1000
SPEC = {
    "rollout": {"engine": "Pool", "pool": {"replicas": 1}, "overlap": True, "maxCompletionTokens": TOKENS}
}


def scores(model, ids):
    with torch.no_grad():
        ids_T = torch.tensor(ids)
        logprobs_TV = model(ids_T[None]).logits[0, :-1].log_softmax(-1)
    return logprobs_TV.gather(1, ids_T[1:, None])[:, 0].tolist()


@pytest.fixture
def pool(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("sampling.engines.STOP_IDS", ())  # so that most answers are long
    spec = parse_run(tiny_manifest(tiny_model, **SPEC), "test").spec

    def as_the_operator_starts_it(weights, port):
        command = vllm.server(str(weights), vllm.policy_options(spec, 0, has_priorities=True), None, 0)
        return [each.replace(f"$({Env.SIDECAR_PORT})", str(port)) for each in command]

    env, pool = server_env(**vllm.policy_env(0)), Pool(tiny_model, tmp_path, scores, **SPEC)
    pool.start(as_the_operator_starts_it, env)
    yield pool
    pool.close()


def test_each_token_has_the_log_probability_of_the_weights_that_it_names(pool):
    models = [copy.deepcopy(pool.model)]
    with pool.engine.sampler(0) as sampler:
        pool.await_ready(sampler, 1)
        futures = [sampler.submit(Request([5, 40 + seed], seed // 2, seed)) for seed in range(4)]
        for version in (1, 2):
            enough = pool.servers[0].tokens + 40 * len(futures)
            pump_until(sampler, lambda: pool.servers[0].tokens > enough)  # noqa: B023
            with torch.no_grad():
                for weight in pool.model.parameters():
                    weight += torch.randn_like(weight) * 0.005
            models.append(copy.deepcopy(pool.model))
            pool.engine.sync(version)
            pump_until(sampler, lambda: pool.versions() == [version])  # noqa: B023
        rollouts = finish(sampler, futures)

    assert any(len(each.later_versions) == 2 and len(each.completion_ids) == TOKENS for each in rollouts)
    for rollout in rollouts:
        starts, versions = zip((0, rollout.policy_version), *rollout.later_versions, strict=True)
        ids, length = [*rollout.prompt_ids, *rollout.completion_ids], len(rollout.completion_ids)
        by_version = [torch.tensor(scores(model, ids)[-length:]) for model in models]
        for version, start, end in zip(versions, starts, [*starts[1:], length], strict=True):
            found = torch.tensor(rollout.logprobs[start:end])
            gaps = [(found - each[start:end]).abs().max() for each in by_version]
            assert [number for number, gap in enumerate(gaps) if gap < SYNCED] == [version]
