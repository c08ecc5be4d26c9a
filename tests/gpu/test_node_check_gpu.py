"""The check of the nodes and the timing of layers, on CUDA and NCCL."""

import json
import socket
import subprocess
import sys

import pytest
import torch

from gpu.devices import DEVICE, IS_CPU, need_gpus, on_devices, train
from grpo_trainer.runtime.node_check import exercises
from grpo_trainer.runtime.pace import LayerTimer
from support.local import status_of
from support.runs import sft_manifest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_device_gets_the_exact_results(dtype):
    exercises.try_device(torch.device(DEVICE), dtype)


def test_small_group_of_fresh_processes_gets_the_right_sum(monkeypatch):
    need_gpus(2)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = torch.distributed.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    order = {"address": address, "name": "test", "size": 2, "seconds": 120}
    orders = [order | {"rank": rank, "device": "cpu" if IS_CPU else f"cuda:{rank}"} for rank in range(2)]
    ranks = [
        subprocess.Popen([sys.executable, "-P", exercises.__file__, json.dumps(each)]) for each in orders
    ]
    assert ([rank.wait(300) for rank in ranks], store.num_keys() > 0) == ([0, 0], True)


def test_timer_sees_that_more_tokens_take_longer():
    layer, timer, paces = torch.nn.Linear(1024, 1024, device=DEVICE), LayerTimer(), []
    timer.take(layer)
    for tokens in (8, 8, 8192):
        layer(torch.ones(tokens, 1024, device=DEVICE))
        paces.append(timer.take(layer))
    assert (paces[2][0] > paces[1][0] > 0, paces[2][1]) == (True, 8192 * 1024 * 1024)


def test_two_ranks_pass_the_check_and_train(model, tmp_path):
    folder = train(tmp_path, on_devices(sft_manifest(model), ranks=2))
    logs = "".join(log.read_text() for log in folder.glob("logs/attempt-1/pod-*/pytorch.log"))
    assert (logs.count("Checked the devices"), status_of(folder)["goodput"]["share"] > 0) == (2, True)
