"""`grpo check-gpu`, with the CPU standing in. It finds the image through the chart's operator."""

import json

import pytest

from cluster.harness import GPU_TAINT
from support.local import grpo

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

TOLERATING = ("--set", f"workers.tolerations={json.dumps([GPU_TAINT])}")


def test_gpu_tests_run_in_a_restricted_pod_that_is_then_deleted(team):
    options = ["--cpu", "-n", team.name, *TOLERATING]
    options += ["--set", "workers.resources.requests.memory=1Gi"]
    done = grpo("check-gpu", *options, "-k", "basics or (test_packed_pass_of_each_family and sliding)")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-6:] == [
        "works    1/1     basics: each gpu multiplies in bfloat16",
        "works    1/1     basics: ranks add up their numbers",
        "works    1/2     kernels: packed pass of each family",
        "",
        "1 skipped: a CPU cannot stand in for this",
        "3 passed, 1 skipped.",
    ]
    assert all(pod["metadata"].get("deletionTimestamp") for pod in team.get("pods"))


def test_pod_that_gets_no_gpu_says_so_and_is_deleted(team):
    options = ["--set", "workers.gpuResourceName=example.com/gpu", *TOLERATING]
    done = grpo("check-gpu", "-n", team.name, "--wait-seconds", 5, *options)
    assert (done.returncode, "Insufficient example.com/gpu" in done.stderr) == (3, True), done.stderr
    assert all(pod["metadata"].get("deletionTimestamp") for pod in team.get("pods"))
