"""A Pool engine with no trainer, and its servers as real processes."""

import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil

from grpo_api.contract import Env
from sampling.engines import TOKEN, as_the_standin_scores, engine_of, pump_until, sharp_model
from support.runs import ROOT, merged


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
        lines = get(self.vllm_port, "/metrics")[1].splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("vllm:generation_tokens_total")
        )

    def kill(self):
        if self.process.poll() is None:
            for each in (*self.process.children(recursive=True), self.process):
                each.kill()
            self.process.wait()


class Pool:
    def __init__(self, model_folder, folder, scores=as_the_standin_scores, **spec):
        self.folder, self.port, self.servers, self.reasons = folder, free_port(), [], []
        self.model = sharp_model(model_folder)
        (folder / "trainer").mkdir()
        self.engine = engine_of(
            model_folder,
            self.model,
            weights_dir=folder / "trainer",
            pool_port=self.port,
            on_wait=self.reasons.append,
            scores=scores,
            **merged({"rollout": {"engine": "Pool", "pool": {"replicas": 3}}}, spec),
        )
        self.engine.sync(0)

    def add(self, *faults):
        standin = [sys.executable, ROOT / "tests/support/vllm_standin.py"]
        return self.start(lambda weights, port: [*standin, f"--port={port}", *faults])

    def start(self, command_of, env=None):
        """`command_of` takes the folder of the weights and a port, and gives vLLM's command."""
        folder, port, vllm_port = self.folder / f"server-{len(self.servers)}", free_port(), free_port()
        (folder / "weights").mkdir(parents=True)
        own = {
            Env.POOL_URL: f"http://127.0.0.1:{self.port}",
            Env.POOL_TOKEN: TOKEN,
            Env.POD_IP: "127.0.0.1",
            Env.SERVER_PORT: str(port),
            Env.SIDECAR_PORT: str(vllm_port),
            Env.WEIGHTS_DIR: str(folder / "weights"),
            Env.RESULT_FILE: str(folder / "result"),
        }
        vllm = command_of(folder / "weights", vllm_port)
        command = [sys.executable, "-m", "grpo_trainer.engines.pool_server", *vllm]
        process = psutil.Popen(command, env=os.environ | own | (env or {}), stdin=subprocess.DEVNULL)
        self.servers.append(Server(process, port, vllm_port, folder))
        return self.servers[-1]

    def await_ready(self, sampler, count):
        pump_until(sampler, lambda: self.engine.take_metrics()["samplers/ready"] == count)
        # The router hears of it a moment later.
        pump_until(sampler, lambda: len(self.engine._router._servers) == count)

    def versions(self):
        return [each["version"] for each in json.loads(get(self.port, "/servers", token=TOKEN)[1])["servers"]]

    def close(self):
        for server in self.servers:
            server.kill()
        self.engine.close()


def finish(sampler, futures):
    pump_until(sampler, lambda: all(future.done() for future in futures))
    return [future.result() for future in futures]
