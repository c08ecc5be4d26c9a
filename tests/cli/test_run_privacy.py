"""What `grpo run` opens to the network, and what its ranks accept from it."""

import os

import pyarrow.parquet
import pytest

from support.listeners import beyond_loopback, listeners_of_run
from support.runs import rows_file, tiny_manifest
from support.vllm import BIN, spied_sidecar

# Every collective of torch's that takes objects reads them with this function.
WATCHING = """
import os, sys

if sys.orig_argv[-2:] == ["-m", "grpo_trainer"]:
    from torch.distributed import distributed_c10d
    from grpo_trainer.runtime.progress import Reporter

    def unpickle(*_):
        raise RuntimeError("a rank has unpickled a message")

    def hear(self, pulse, plain=Reporter.hear):
        open(f"heard-{pulse.rank}", "w").close()
        plain(self, pulse)

    assert distributed_c10d._tensor_to_object
    distributed_c10d._tensor_to_object, Reporter.hear = unpickle, hear
"""
REWARD = """
import decimal

def letters(completions, log_extra, **_):
    log_extra("share", [decimal.Decimal("0.5")] * len(completions))
    return [sum(map(str.isalpha, turns[0]["content"])) for turns in completions]
"""


@pytest.mark.acceptance
def test_two_ranks_and_a_router_listen_on_loopback_and_unpickle_nothing(tmp_path, tiny_model):
    (tmp_path / "sitecustomize.py").write_text(WATCHING)
    (tmp_path / "mine.py").write_text(REWARD)
    tests = {"language": "python", "test_cases": [{"input": "", "output": "1"}]}
    rows = [{"prompt": f"Print {n}", "verification_info": tests} for n in range(8)]
    document = tiny_manifest(
        tiny_model,
        dataset={"path": rows_file(tmp_path, rows)},
        rewards=[{"name": "binary_code"}, {"name": "custom", "function": "mine:letters"}],
        workers={"nodes": 2, "env": [{"name": "GLOO_SOCKET_IFNAME", "value": "of-a-cluster"}]},
        training={"maxSteps": 2, "sharding": "ZeRO3"},
        logging={"completions": True},
    )
    found = listeners_of_run(tmp_path, document, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert beyond_loopback(found) == {}
    programs = list(found.values())
    assert [sum(word in each for each in programs) for word in ("--rdzv-conf", "grpo_sandbox")] == [1, 1]
    assert sum(each.endswith("-u -m grpo_trainer") for each in programs) >= 3  # progress, and gloo on each

    assert (tmp_path / "heard-1").exists()
    table = pyarrow.parquet.read_table(min(tmp_path.glob("run/completions/*.parquet")))
    assert table["share"].to_pylist() == ["0.5"] * 16
    token = (tmp_path / "run/.progress-token").read_bytes()
    files = [file for file in tmp_path.rglob("*") if file.is_file() and token in file.read_bytes()]
    assert [file.name for file in files] == [".progress-token"]


@pytest.mark.vllm
@pytest.mark.acceptance
def test_sidecar_listens_on_loopback(tmp_path, tiny_model):
    document = tiny_manifest(tiny_model, rollout=spied_sidecar(), training={"maxSteps": 1})
    path = os.pathsep.join([os.environ["PATH"], str(BIN)])
    found = listeners_of_run(tmp_path, document, env=os.environ | {"PATH": path})
    assert (beyond_loopback(found), any("vllm serve" in each for each in found.values())) == ({}, True)
