"""The affinity against bad nodes, before the real API server and scheduler."""

import json

import pytest

from cluster.harness import kubectl
from grpo_api.nodes import CLEAR_ANNOTATION
from support.local import condition

pytestmark = pytest.mark.cluster


def test_run_that_avoids_every_node_says_so_and_is_placed_once_they_are_cleared(team):
    names = kubectl("get", "nodes", "-ojsonpath={.items[*].metadata.name}").stdout.split()
    known = {"state": "Avoided", "reason": "NodeCheckFailed", "blames": 1, "attempt": 1, "savedStep": 0}
    bad = [known | {"name": name, "time": "2026-01-01T00:00:00Z"} for name in names]
    linux = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}
    own = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [linux]}}}
    team.apply(team.manifest(suspend=True, workers={"affinity": own}))
    team.until_phase("Suspended")
    planted = json.dumps({"status": {"badNodes": bad}})
    team.kubectl("patch", "grpo/tiny", "--subresource=status", "--type=merge", "-p", planted)
    team.kubectl("patch", "grpo/tiny", "--type=merge", "-p", '{"spec": {"suspend": false}}')

    status = team.until(lambda status: "node affinity" in condition(status, "Running").get("message", ""))
    assert f"keep off {', '.join(names)}" in condition(status, "Running")["message"]
    assert "goodput" not in status

    team.kubectl("annotate", "grpo/tiny", f"{CLEAR_ANNOTATION}=1")
    status = team.until(lambda status: "goodput" in status)
    assert (status["attempt"]["number"], status.get("badNodes"), status["restarts"]) == (2, None, 0)
