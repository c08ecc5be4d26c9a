"""The Pool engine, with servers that are real processes around a stand-in for vLLM."""

import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from grpo_api.contract import Env
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Request
from sampling.engines import TOKEN, answers, engine_of, pump_until, sharp_model
from support.runs import ROOT

REQUESTS = [Request([5, 40 + 10 * group], group, seed, max_tokens=6) for group in range(4) for seed in (0, 1)]
COUNTED = [list(range(request.prompt_ids[-1] + 1, request.prompt_ids[-1] + 7)) for request in REQUESTS]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path, method="GET", token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", method=method, headers=headers)
    try:
        with urllib.request.urlopen(request, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, ""


@dataclass
class Server:
    process: psutil.Popen
    port: int
    vllm_port: int
    folder: Path

    @property
    def tokens(self):
        return int(get(self.vllm_port, "/metrics")[1].split()[-1])

    def kill(self):
        if self.process.poll() is None:
            for each in (*self.process.children(), self.process):
                each.kill()
            self.process.wait()


class Pool:
    def __init__(self, model_folder, folder):
        self.folder, self.port, self.servers, self.reasons = folder, free_port(), [], []
        self.model = sharp_model(model_folder)
        (folder / "trainer").mkdir()
        self.engine = engine_of(
            model_folder,
            self.model,
            weights_dir=folder / "trainer",
            pool_port=self.port,
            on_wait=self.reasons.append,
            rollout={"engine": "Pool", "pool": {"replicas": 1}},
        )
        self.engine.sync(0)

    def add(self, *faults):
        folder, port, vllm_port = self.folder / f"server-{len(self.servers)}", free_port(), free_port()
        (folder / "weights").mkdir(parents=True)
        env = {
            Env.POOL_URL: f"http://127.0.0.1:{self.port}",
            Env.POOL_TOKEN: TOKEN,
            Env.POD_IP: "127.0.0.1",
            Env.SERVER_PORT: str(port),
            Env.SIDECAR_PORT: str(vllm_port),
            Env.WEIGHTS_DIR: str(folder / "weights"),
            Env.RESULT_FILE: str(folder / "result"),
        }
        vllm = [sys.executable, ROOT / "tests/support/vllm_standin.py", f"--port={vllm_port}", *faults]
        command = [sys.executable, "-m", "grpo_trainer.engines.pool_server", *vllm]
        process = psutil.Popen(command, env=os.environ | env, stdin=subprocess.DEVNULL)
        self.servers.append(Server(process, port, vllm_port, folder))
        return self.servers[-1]

    def await_ready(self, sampler, count):
        pump_until(sampler, lambda: self.engine.take_metrics()["samplers/ready"] == count)
        # The router hears of it a moment later.
        pump_until(sampler, lambda: len(self.engine._router._servers) == count)


@pytest.fixture
def pool(tiny_model, tmp_path):
    yield (pool := Pool(tiny_model, tmp_path))
    for server in pool.servers:
        server.kill()
    pool.engine.close()


def finish(sampler, futures):
    pump_until(sampler, lambda: all(future.done() for future in futures))
    return [future.result() for future in futures]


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


@pytest.mark.slow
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
