"""Changing the nodes of a suspended run."""

import json

import pytest

from checkpoints.resize_cases import RESIZES, before_and_after
from cluster import gate
from support.local import eventually, grpo, metrics_of
from support.runs import merged

pytestmark = pytest.mark.cluster

# The missing claim keeps the operator from starting pods.
HELD = {"storage": {"modelCacheClaim": "absent"}, "preflight": {"enabled": False}}


def test_api_server_allows_the_resizes_that_python_does_and_only_while_suspended(team):
    def apply(document, name, *options, suspend=True):
        document = merged(document, {"metadata": {"name": name}, "spec": HELD | {"suspend": suspend}})
        return team.kubectl("apply", "-f-", *options, objects=[document], check=False).stderr

    def start(document, name, phase, **options):
        assert apply(document, name, **options) == ""
        target = f"{document['kind'].lower()}/{name}"
        team.kubectl("wait", target, f"--for=jsonpath={{.status.phase}}={phase}")
        started = json.dumps({"status": {"startTime": "2026-01-01T00:00:00Z"}})
        team.kubectl("patch", target, "--subresource=status", "--type=merge", "-p", started)

    for number, (kind, rest, change, _, refusal) in enumerate(RESIZES):
        before, after = before_and_after(kind, rest, change)
        start(before, f"case-{number}", "Suspended")
        said = apply(after, f"case-{number}", "--dry-run=server", suspend=False)
        assert refusal in said if refusal else said == "", (number, said)
    before, after = before_and_after(*RESIZES[0][:3])
    start(before, "active", "Pending", suspend=False)
    assert "the phase is Suspended" in apply(after, "active", "--dry-run=server")


@pytest.mark.acceptance
def test_suspended_run_on_two_pods_goes_on_with_one(team):
    def patch(**spec):
        team.kubectl("patch", "grpo/tiny", "--type=merge", "-p", json.dumps({"spec": spec}))

    held, training = gate.hold(team.volume, 3), {"sharding": "FSDP2", "maxSteps": 6}
    team.apply(gate.CONFIG_MAP, team.manifest(workers={"nodes": 2}, training=training, rewards=[gate.REWARD]))
    gate.until_reached(held)
    first = team.until(gate.at_step(3))
    patch(suspend=True)
    team.until_phase("Suspended")
    patch(suspend=False, workers={"nodes": 1}, training={"gradientAccumulationSteps": 2})
    eventually(lambda: "SIGTERM: stopping" in grpo("logs", "tiny", "-n", team.name).stdout, pause=1)
    held.unlink()
    last = team.until_phase("Succeeded")
    assert (last["attempt"]["nodes"], last["storage"], last["crashes"]) == (1, first["storage"], 0)
    rows = metrics_of(team.run_dir(last))
    assert [(row["step"], row["attempt"]) for row in rows] == [(n, 1 if n <= 3 else 2) for n in range(1, 7)]
