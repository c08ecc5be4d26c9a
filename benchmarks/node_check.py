"""What the check of the nodes adds to the start of an attempt, on the CPU.

    python benchmarks/node_check.py [--ranks 2] [--rounds 9]

Each round forks the ranks twice, with the check and without, and times the slowest from a common start until
it has joined the others over gloo and passed a barrier.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import sys
import time
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from grpo_api.spec import GRPORunSpec
from grpo_trainer.runtime.node_check import NodeCheck

LEAST = {"model": {"name": "org/model"}, "dataset": {"path": "data.jsonl"}, "rewards": [{"name": "accuracy"}]}


def fail(error: Exception) -> NoReturn:
    print(error, file=sys.stderr)
    os._exit(1)


def keep_store(listener: socket.socket) -> None:
    address = listener.getsockname()
    store = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno()
    )
    store.wait(["never"])


def join(check: NodeCheck, start: Any, results: Any) -> None:
    os.environ.update(
        MASTER_ADDR=check.address[0],
        MASTER_PORT=str(check.address[1]),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo",
    )
    start.wait()
    started, cpu_started = time.perf_counter(), time.process_time()
    with check.around_joining():
        dist.init_process_group("gloo", rank=check.rank, world_size=check.spec.workers.world_size)
    dist.barrier()
    results.put((time.perf_counter() - started, time.process_time() - cpu_started))


def measure(ranks: int, seconds: float) -> tuple[float, float]:
    spec, forking = (
        GRPORunSpec.model_validate(LEAST | {"workers": {"nodes": ranks}}),
        multiprocessing.get_context("fork"),
    )
    start, results = forking.Barrier(ranks), forking.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (keeper := forking.Process(target=keep_store, args=(listener,), daemon=True)).start()
        for rank in range(ranks):
            check = NodeCheck(spec, rank, listener.getsockname(), seconds, fail)
            forking.Process(target=join, args=(check, start, results)).start()
    wall, cpu = zip(*(results.get() for _ in range(ranks)), strict=True)
    keeper.kill()
    return max(wall), max(cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rounds = [[measure(arguments.ranks, seconds) for seconds in (0, 120)] for _ in range(arguments.rounds)]
    for name, found in zip(("Without the check", "With it"), zip(*rounds, strict=True), strict=True):
        wall, cpu = (1000 * statistics.median(each) for each in zip(*found, strict=True))
        print(f"{name}: {wall:.0f} ms, and {cpu:.0f} ms of a rank's CPU")


if __name__ == "__main__":
    main()
