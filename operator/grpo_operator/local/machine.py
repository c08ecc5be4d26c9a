"""What this machine has to share among the containers."""

import errno
import os
import random
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from grpo_api.errors import InputError
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec

LOOPBACK = "127.0.0.1"
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
# These win over the shell's and the spec's, which were meant for a cluster's network.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE, "VLLM_HOST_IP": LOOPBACK}
# Below those that the kernel gives to outgoing connections: a server may take a minute to bind its own.
_PORTS = range(10_000, 32_768)


class Ports:
    """Free ports, none handed out twice. Pods share one address here, so they cannot share numbers."""

    def __init__(self) -> None:
        self._given: set[int] = set()

    def take(self) -> int:
        while True:
            port = random.SystemRandom().choice(_PORTS)
            with socket.socket() as probe:
                try:
                    probe.bind((LOOPBACK, port))
                except OSError as error:
                    if error.errno == errno.EADDRINUSE:
                        continue
                    raise
            if port not in self._given:
                self._given.add(port)
                return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(0.1)
        return probe.connect_ex((LOOPBACK, port)) == 0


def gpus(shell: Mapping[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in shell:
        return [device for device in shell["CUDA_VISIBLE_DEVICES"].split(",") if device not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


def search_path(env: Mapping[str, str]) -> str:
    """The programs that were installed beside `grpo` are there even when its environment is not active."""
    return os.pathsep.join([env.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def check(spec: RunSpec, shell: Mapping[str, str]) -> None:
    """Refuses a run that this machine cannot hold."""
    if isinstance(spec, LanguageRunSpec) and spec.sandbox.pods:
        raise InputError(
            "spec.sandbox.pods: only a cluster makes pods. If no task needs an image, add --set "
            "sandbox.pods=null, and sessions run in the jail."
        )
    needed, found = spec.total_gpus, len(gpus(shell))
    if needed > found:
        has_pool = isinstance(spec, GRPORunSpec) and spec.pool_gpus
        fields = "spec.workers.gpus and spec.rollout.pool" if has_pool else "spec.workers.gpus"
        raise InputError(
            f"{fields}: the run needs {needed} GPUs, and this machine has {found}. To try it on the "
            "CPU, add --cpu."
        )
    wanted = [spec.gpus_for(each) + spec.reader_gpus * each.needs_reader for each in spec.benchmarks]
    if (most := max(wanted, default=0)) > found:
        raise InputError(
            f"spec.benchmarks: a benchmark needs {most} GPUs, and this machine has {found}. Lower its gpus, "
            "or add --cpu."
        )
    if shutil.which("vllm", path=search_path(shell)):
        return
    if isinstance(spec, GRPORunSpec) and spec.engine != "Transformers":
        option = "--cpu" if spec.rollout.pool or spec.rollout.overlap else "--set rollout.engine=Transformers"
        raise InputError(
            f"spec.rollout.engine: {spec.engine} needs vLLM, which is not installed. Install the `gpu` "
            f"extra, or add {option}."
        )
    if isinstance(spec, RetrieverRunSpec) and spec.serves_reader:
        raise InputError(
            "spec.reader: with no url it needs vLLM, which is not installed. Install the `gpu` extra, or add "
            "--set reader.url=ADDRESS."
        )


def defaults(spec: RunSpec) -> dict[str, str]:
    """Variables that make several pods get along on one machine. The user's own take precedence."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    processes = spec.workers.world_size + spec.evaluation.max_concurrent * bool(spec.benchmarks)
    if isinstance(spec, GRPORunSpec) and spec.rollout.pool:
        processes += spec.rollout.pool.replicas
    return {"OMP_NUM_THREADS": str(max(1, cores // processes))}
