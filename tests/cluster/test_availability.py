"""The operator's replicas, and an API server that is down or sheds load."""

import time

import pytest

from cluster import gate
from cluster.harness import SYSTEM, kubectl, leader, operator_restarts, signal_container, signal_leader
from cluster.outages import API_PORT, operator_throttled, port_closed
from support.local import eventually, metrics_of
from support.runs import manifest

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]


def log_of(pod):
    return kubectl("-n", SYSTEM, "logs", pod).stdout


def test_frozen_leader_is_replaced_and_writes_nothing_when_it_wakes(team):
    restarts, old = operator_restarts(), signal_leader("SIGSTOP")
    try:
        team.apply(manifest("tiny", storage={"existingClaim": "absent"}))
        team.until_reason("ClaimNotFound")
        new, before = leader(), len(log_of(old))
        team.kubectl("delete", "networkpolicies", "--all")  # whoever acts makes it again
    finally:
        signal_container(SYSTEM, old, "SIGCONT")
    eventually(lambda: "has stopped" in log_of(old)[before:] and team.get("networkpolicies"))
    assert team.name not in log_of(old)[before:]
    assert (new != old, leader(), operator_restarts()) == (True, new, restarts)


def refusals():
    lines = kubectl("get", "--raw", "/metrics").stdout.splitlines()
    ours = (line for line in lines if "rejected_requests_total{" in line and 'level="starved"' in line)
    return sum(int(line.split()[-1]) for line in ours)


def test_run_is_unharmed_by_an_api_server_that_throttles_and_is_then_away(team):
    holds = [gate.hold(team.volume, step) for step in (1, 3)]
    with operator_throttled():
        team.apply(gate.CONFIG_MAP, team.manifest(rewards=[gate.REWARD]))
        team.until(gate.at_step(1))
        assert refusals() > 0
    pod = team.trainer_pod(0)
    with port_closed(API_PORT):
        holds[0].unlink()
        gate.until_reached(holds[1])
        time.sleep(70)  # past the Lease, and past the time after which a node counts as silent
    team.until(gate.at_step(3))
    holds[1].unlink()
    status = team.until_phase("Succeeded")
    assert (status["attempt"]["number"], team.trainer_pod(0)) == (1, pod)
    assert [row["step"] for row in metrics_of(team.run_dir(status))] == [1, 2, 3, 4]
