import shutil

import pytest

from cluster.harness import CHART, SYSTEM, call, install, kubectl
from support.local import eventually
from support.runs import manifest

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("operator")]

ACCOUNT = f"system:serviceaccount:{SYSTEM}:grpo-operator"


def may(*action):
    return kubectl("auth", "can-i", *action, f"--as={ACCOUNT}", check=False).stdout.strip() == "yes"


def test_operator_runs_under_its_own_account_with_no_torch():
    assert (
        kubectl("-n", SYSTEM, "get", "pods", "-ojsonpath={.items[*].spec.serviceAccountName}").stdout
        == "grpo-operator grpo-operator"
    )
    done = kubectl(
        "-n", SYSTEM, "exec", "deployment/grpo-operator", "--", "python", "-c", "import torch", check=False
    )
    assert "No module named 'torch'" in done.stderr


def test_operator_can_read_no_secret_and_make_no_pod():
    assert may("create", "jobs")
    for action in (
        "get secrets",
        "list secrets",
        "patch grposweeps",
        "patch sftruns",
        "delete pvc",
        "create pods",
        "create roles",
    ):
        assert not may(*action.split()), action


def test_schema_refuses_a_mistyped_value():
    assert "namespace" in call("helm", "template", CHART, "--set", "namespace=a", check=False).stderr


def test_upgrade_changes_the_crd_and_can_narrow_the_namespaces(team, tmp_path):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    crd = chart / "files/crds/grporuns.yaml"
    crd.write_text(crd.read_text().replace("name: ETA", "name: Left"))
    held = manifest("tiny", storage={"existingClaim": "absent"})
    try:
        install(f"namespaces={{{team.name}}}", chart=chart)
        kubectl("apply", "-f-", objects=[held])
        team.apply(held)
        team.until_reason("ClaimNotFound")
        assert "LEFT" in team.kubectl("get", "grpo").stdout
        assert (may("list", "grporuns", "-n", team.name), may("list", "grporuns")) == (True, False)
        assert not kubectl("get", "grpo/tiny", "-ojsonpath={.status}").stdout
        call("helm", "uninstall", "grpo-operator", "-n", SYSTEM, "--wait")
        assert team.status()["phase"] == "Pending"
    finally:
        install()
    eventually(lambda: kubectl("get", "grpo/tiny", "-ojsonpath={.status}").stdout)
    kubectl("delete", "grpo/tiny")
