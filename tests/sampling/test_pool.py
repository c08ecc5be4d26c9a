"""The Pool engine, with servers that are real processes around a stand-in for vLLM."""

import signal

import pytest
import torch
from safetensors.torch import load_file

from grpo_operator.local.machine import is_listening
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Request
from sampling.engines import TOKEN, answers, pump_until
from sampling.pools import Pool, finish, get
from support.local import eventually

pytestmark = pytest.mark.slow

REQUESTS = [Request([5, 40 + 10 * group], group, seed, max_tokens=6) for group in range(4) for seed in (0, 1)]
COUNTED = [list(range(request.prompt_ids[-1] + 1, request.prompt_ids[-1] + 7)) for request in REQUESTS]


@pytest.fixture
def pool(tiny_model, tmp_path):
    yield (pool := Pool(tiny_model, tmp_path))
    pool.close()


def test_groups_are_spread_over_servers_that_hold_the_trainers_weights_and_refuse_strangers(pool):
    servers = [pool.add(), pool.add()]
    with pool.engine.sampler(0) as sampler:
        pool.await_ready(sampler, 2)
    with torch.no_grad():
        pool.model.model.norm.weight[3] += 1
    pool.engine.sync(1)
    rollouts = answers(pool.engine, REQUESTS)
    assert [(each.completion_ids, each.policy_version) for each in rollouts] == [(ids, 1) for ids in COUNTED]
    assert [server.tokens for server in servers] == [24, 24]
    assert 0 < pool.engine.take_metrics()["weights/sent_bytes"] < 20_000
    for server in servers:
        (file,) = (server.folder / "weights").glob("*.safetensors")
        assert torch.equal(load_file(file)["model.norm.weight"], pool.model.model.norm.weight)
        assert TOKEN not in server.process.children()[0].environ().values()

    paths = ["/v1/completions", "/collective_rpc", "/pause", "/metrics", "/health", "/servers", "/weights/x"]
    for port in (servers[0].port, pool.port):
        found = {
            get(port, path, method, token)[0]
            for path in paths
            for method in ("GET", "POST")
            for token in (None, "another")
        }
        assert found == {401}
    # Even the token opens nothing but completions.
    assert {get(servers[0].port, path, "POST", TOKEN)[0] for path in paths[1:]} == {404}


@pytest.mark.parametrize("end", ["killed", "stopped", "vllm dies"])
def test_requests_of_a_lost_server_are_finished_by_another(pool, end):
    lost = pool.add("--hold")
    with pool.engine.sampler(0) as sampler:
        pool.await_ready(sampler, 1)
        futures = [sampler.submit(request) for request in REQUESTS]
        pump_until(sampler, lambda: lost.tokens == 3 * len(REQUESTS))
        other = pool.add()
        if end == "killed":
            lost.kill()
        elif end == "stopped":
            lost.process.terminate()
        else:
            lost.process.children()[0].kill()
        assert [each.completion_ids for each in finish(sampler, futures)] == COUNTED
    # One that is given notice hands back the tokens that it has.
    assert other.tokens == (3 if end == "stopped" else 6) * len(REQUESTS)
    if end != "killed":
        assert lost.process.wait(30) == (end == "vllm dies")
    if end == "vllm dies":
        assert "vLLM ended with status -9" in (lost.folder / "result").read_text()


@pytest.mark.acceptance
def test_run_waits_and_says_why_while_its_only_server_is_silent_and_goes_on_with_a_newcomer(pool):
    silent = pool.add("--hold")
    with pool.engine.sampler(0) as sampler:
        pool.await_ready(sampler, 1)
        futures = [sampler.submit(request) for request in REQUESTS]
        pump_until(sampler, lambda: silent.tokens)
        silent.process.send_signal(signal.SIGSTOP)  # as a machine that vanishes, it closes no connection
        pump_until(sampler, lambda: pool.reasons)
        assert pool.reasons[0].startswith("No server of the pool is running.")
        assert "nothing was heard of it" in pool.reasons[0]
        pool.engine.sync(7)
        pool.add()
        found = [(each.completion_ids, each.policy_version) for each in finish(sampler, futures)]
        pump_until(sampler, lambda: pool.reasons[-1] is None)
    assert found == [(ids, 7) for ids in COUNTED]


def test_server_with_wrong_weights_is_removed_before_it_answers(pool):
    wrong, right = pool.add("--wrong"), pool.add()
    assert wrong.process.wait(60) == 1
    assert "differ from the trainer's by 5" in (wrong.folder / "result").read_text()
    assert [each.completion_ids for each in answers(pool.engine, REQUESTS)] == COUNTED
    assert right.tokens == 6 * len(REQUESTS)


def test_pool_whose_servers_all_disagree_with_the_learner_is_the_specs_fault(pool):
    for _ in range(3):
        pool.add("--wrong")
    with pytest.raises(RunFailure, match=r"spec\.rollout\.pool\.args"):
        answers(pool.engine, REQUESTS)


def test_server_is_not_ready_before_its_vllm_has_the_weights(pool):
    late = pool.start(lambda weights, port: ["sleep", "600"])
    eventually(late.process.children)
    assert not is_listening(late.port)


def test_run_says_why_while_no_server_can_pull_the_weights(pool):
    (pool.folder / "trainer/model/model.safetensors").write_bytes(b"damaged")
    pool.add()
    with pool.engine.sampler(0) as sampler:
        future = sampler.submit(REQUESTS[0])
        pump_until(sampler, lambda: any("does not match its checksum" in each for each in pool.reasons))
        assert not future.done()
