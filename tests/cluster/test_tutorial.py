"""docs/tutorials/cluster.md, as it is written."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from cluster import harness
from support.hub_standin import WRITE_TOKEN
from support.runs import ROOT
from tutorials.follow import blocks, follow
from tutorials.hub import hub_with_the_model

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

# The only node is tainted, has no provisioner, and has no route to the Hub.
_WRAPPERS = """
helm() {{ command helm "$@" --set-json 'tolerations={tolerations}'; }}
kubectl() {{
  if [ "$1" = port-forward ]; then exec kubectl "$@"; fi  # in the background, and to be killed
  if [ "$1" != apply ]; then command kubectl "$@"; return; fi
  cat "$3" | PYTHONPATH={root}/tests {python} -m tutorials.on_the_test_cluster {team} {hub} |
    command kubectl apply -f -
}}
"""


def test_the_tutorial_ends_with_a_scored_revision_and_an_alert(team, tmp_path):
    (folder := tmp_path / "tutorial").mkdir()
    for _, title, body in blocks("laptop"):
        if title:
            (folder / title).write_text(body)
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    kubeconfig = shutil.copy(os.environ["KUBECONFIG"], tmp_path / "kubeconfig")
    harness.kubectl(
        "--kubeconfig", kubeconfig, "config", "set-context", "--current", "--namespace", team.name
    )
    team.add_volume()
    env = {"REPO": str(ROOT), "REGISTRY": "localhost", "TAG": "dev", "KUBECONFIG": str(kubeconfig)}
    with hub_with_the_model(harness.NODE_IP) as hub:
        tolerations = json.dumps([harness.GPU_TAINT])
        first = _WRAPPERS.format(
            tolerations=tolerations, root=ROOT, python=sys.executable, team=team.name, hub=hub.url
        )
        try:
            follow("cluster", folder, env | {"HF_USER": "tester", "HF_TOKEN": WRITE_TOKEN}, first=first)
        finally:
            harness.install()
    repo = hub.repos["tester/sums"]
    assert (repo.private, set(repo.tags)) == (True, {"v1-best"})
    assert b"held-out" in repo.branches["v1-step-000000008"].files["README.md"]
    assert "model.safetensors" in repo.branches["v1"].files
