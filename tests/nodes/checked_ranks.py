"""Makes the check on real ranks over gloo. As a script, it imports torch once and forks each rank."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

FAULTY = Path(__file__).parent / "faulty"


def outcomes(folder, cases):
    """A case has its `faults` by rank. For each, every rank's failure, or None if it has passed."""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, __file__, folder, json.dumps(cases)],
        env=env,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return {
        name: [json.loads((folder / f"{name}-{rank}").read_text()) for rank in range(len(case["faults"]))]
        for name, case in cases.items()
    }


def be_rank(file, rank, port, case):
    size, fault = len(case["faults"]), case["faults"][rank]

    def end(error=None):
        file.write_text(describe(error, rank).model_dump_json() if error else "null")
        os._exit(0)

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if fault == "never comes":
        end(Terminated())
    if fault == "no interface":
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    elif fault not in ("", "bad spec"):
        os.environ.update(FAULT=fault, PYTHONPATH=str(FAULTY))
        runpy.run_path(str(FAULTY / "sitecustomize.py"))
    before = torch.get_rng_state()
    check = NodeCheck(
        make_spec(workers={"nodes": size}), rank, ("127.0.0.1", port), case.get("seconds", 120), end
    )
    try:
        with check.around_joining():
            if fault == "bad spec":
                raise RunFailure("InvalidSpec", "It is refused.")
            torch.distributed.init_process_group("gloo", rank=rank, world_size=size)
        assert torch.equal(before, torch.get_rng_state())
        assert Ranks().gather([rank]) == list(range(size))
    except Exception as error:
        end(error)
    end()


def play(folder, name, case):
    """The store is a process of its own, as torchrun's is."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        if (keeper := os.fork()) == 0:
            store = torch.distributed.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.fileno()
            )
            store.set("up", "")
            time.sleep(900)
            os._exit(0)
    ranks = []
    for rank in range(len(case["faults"])):
        if (child := os.fork()) == 0:
            be_rank(folder / f"{name}-{rank}", rank, port, case)
        ranks.append(child)
    for child in ranks:
        os.waitpid(child, 0)
    os.kill(keeper, 9)
    os.waitpid(keeper, 0)


if __name__ == "__main__":
    import time

    import torch

    from grpo_trainer.core.errors import RunFailure, Terminated
    from grpo_trainer.runtime.failures import describe
    from grpo_trainer.runtime.node_check import NodeCheck
    from grpo_trainer.runtime.ranks import Ranks
    from support.runs import make_spec

    for each in json.loads(sys.argv[2]).items():
        play(Path(sys.argv[1]), *each)
