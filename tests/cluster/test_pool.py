"""A pool of real vLLM servers, in pods of their own."""

import json
import re
import signal
import socket
from collections import Counter

import pyarrow.parquet
import pytest
import requests

from cluster import gate
from cluster.harness import signal_container
from support.local import condition, eventually, grpo, metrics_of
from support.runs import ROOT, rows_file
from support.vllm import spied_pool, steps_out_of_sync

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

STEPS, GROUPS, STALENESS = 30, 4, 2


def servers_of(team):
    pods = team.get("pods", "-lapp.kubernetes.io/component=pool")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def resize(team, replicas):
    patch = {"spec": {"rollout": {"pool": {"replicas": replicas}}}}
    team.kubectl("patch", "grpo/tiny", "--type=merge", "-p", json.dumps(patch))


def until_ready(team, count):
    team.until(lambda status: status.get("pool") == {"ready": count, "replicas": count})


class Hold:
    """With overlap, not every step has a call of the reward. One of these steps has."""

    def __init__(self, team, step):
        self._files = [gate.hold(team.volume, step + later) for later in range(STALENESS + 2)]

    def until_reached(self):
        marks = [file.with_name(file.name.replace("hold", "reached")) for file in self._files]
        eventually(lambda: any(mark.exists() for mark in marks), 900)

    def release(self):
        for file in self._files:
            file.unlink()


def assert_closed(pod):
    address = pod["status"]["podIP"]
    for path in ("v1/completions", "collective_rpc", "update_weights", "pause", "metrics", "invocations"):
        assert requests.post(f"http://{address}:8001/{path}", timeout=30).status_code == 401
    with pytest.raises(ConnectionRefusedError):  # vLLM's own port
        socket.create_connection((address, 8000), timeout=30)


def test_run_ends_in_its_first_attempt_though_a_server_is_killed_and_the_pool_resized(team, tmp_path):
    prompts = [f"question {number}?" for number in range(STEPS * GROUPS)]
    (data := tmp_path / "data").mkdir()
    rows = rows_file(data, [{"prompt": prompt} for prompt in prompts])
    rollout = spied_pool(2) | {"overlap": True, "maxStaleness": STALENESS}
    team.share(data)
    team.share(ROOT)
    rollout["pool"] |= team.mounts
    holds = [Hold(team, step) for step in (2, 12, 20)]
    run = team.manifest(
        dataset={"path": rows},
        rollout=rollout,
        rewards=[gate.REWARD],
        training={"maxSteps": STEPS, "perDeviceBatchSize": 4 * GROUPS},
        checkpoints={"every": STEPS},
        logging={"completions": True},
    )
    team.apply(gate.CONFIG_MAP, run)

    holds[0].until_reached()
    until_ready(team, 2)
    doomed = servers_of(team)[0]
    assert_closed(doomed)
    name, address = doomed["metadata"]["name"], doomed["status"]["podIP"]
    assert "Application startup complete" in grpo("logs", "tiny", "-n", team.name, "-c", "pool").stdout
    # vLLM is frozen first, so that the server takes requests with it.
    freeze = f"import psutil; psutil.Process(1).children()[0].send_signal({int(signal.SIGSTOP)})"
    team.kubectl("exec", name, "--", "python", "-c", freeze)
    step = team.status()["progress"]["step"]
    holds[0].release()
    team.until(lambda status: status["progress"]["step"] > step)
    signal_container(team.name, name, "SIGKILL")

    holds[1].until_reached()
    resize(team, 3)
    until_ready(team, 3)
    holds[1].release()
    holds[2].until_reached()
    for pod in servers_of(team):
        assert "spy: completion request" in team.kubectl("logs", pod["metadata"]["name"]).stdout
    resize(team, 1)
    holds[2].release()

    status = team.until_phase("Succeeded")
    assert (status["attempt"]["number"], status["restarts"], condition(status, "PoolReady")) == (1, 0, {})
    eventually(lambda: not team.get("deployments"))
    run_dir = team.run_dir(status)
    lost = f"The server at http://{address}:8001 is lost: (it has restarted|nothing was heard)"
    assert re.search(lost, grpo("logs", "tiny", "-n", team.name).stdout)
    tables = map(pyarrow.parquet.read_table, run_dir.glob("completions/*.parquet"))
    trained = Counter(turns[-1]["content"] for table in tables for turns in table["prompt"].to_pylist())
    assert trained == dict.fromkeys(prompts, 4)
    metrics = metrics_of(run_dir)
    assert (len(metrics), max(row["sampling/staleness"] for row in metrics) <= STALENESS) == (STEPS, True)
    assert max(row["samplers/ready"] for row in metrics) == 3
    assert steps_out_of_sync([row for row in metrics if not row["sampling/staleness"]]) == []
