import shutil

import pytest
import yaml

from cluster import gate
from cluster.harness import CHART, SYSTEM, call, install, kubectl, leader
from grpo_api import VERSION
from support.local import eventually
from support.runs import ROOT, manifest

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("operator")]

ACCOUNT = f"system:serviceaccount:{SYSTEM}:grpo-operator"


def may(*action):
    return kubectl("auth", "can-i", *action, f"--as={ACCOUNT}", check=False).stdout.strip() == "yes"


def uninstall():
    call("helm", "uninstall", "grpo-operator", "-n", SYSTEM, "--wait")


def test_operator_runs_under_its_own_account_with_no_torch():
    assert (
        kubectl("-n", SYSTEM, "get", "pods", "-ojsonpath={.items[*].spec.serviceAccountName}").stdout
        == "grpo-operator grpo-operator"
    )
    done = kubectl(
        "-n", SYSTEM, "exec", "deployment/grpo-operator", "--", "python", "-c", "import torch", check=False
    )
    assert "No module named 'torch'" in done.stderr


def test_operator_can_read_no_secret_and_enter_no_pod():
    assert may("create", "jobs")
    for action in (
        "get secrets",
        "list secrets",
        "patch grposweeps",
        "patch sftruns",
        "delete pvc",
        "create pods --subresource=exec",
        "create roles",
    ):
        assert not may(*action.split()), action


def test_admin_who_allows_no_session_pods_grants_no_right_to_make_pods():
    rendered = call("helm", "template", CHART, "--set=maxSessionPods=0", "-s", "templates/rbac.yaml").stdout
    rules = [rule for obj in yaml.safe_load_all(rendered) for rule in obj.get("rules", ())]
    assert [rule["verbs"] for rule in rules if "pods" in rule["resources"]] == [["list", "watch", "delete"]]


def test_schema_refuses_a_mistyped_value():
    assert "namespace" in call("helm", "template", CHART, "--set", "namespace=a", check=False).stderr


def test_pull_secrets_are_written_as_in_a_pod_and_reach_the_runs():
    secrets = "--set=imagePullSecrets[0].name=a,imagePullSecrets[1].name=b"
    rendered = call("helm", "template", CHART, secrets, "--show-only=templates/deployment.yaml").stdout
    pod = yaml.safe_load(rendered)["spec"]["template"]["spec"]
    assert pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert {"name": "GRPO_IMAGE_PULL_SECRETS", "value": "a,b"} in pod["containers"][0]["env"]


@pytest.mark.parametrize(
    ("options", "istio"),
    [
        ([], "false"),
        (["--set=networkPolicies=null"], "false"),  # as after --reuse-values
        (['--set-json=podLabels={"sidecar.istio.io/inject":"true"}'], "true"),
        (['--set-json=podAnnotations={"sidecar.istio.io/inject":"true"}'], None),
    ],
)
def test_operator_stays_out_of_meshes_unless_asked_and_makes_policies(options, istio):
    rendered = call("helm", "template", CHART, *options, "--show-only=templates/deployment.yaml").stdout
    pod = yaml.safe_load(rendered)["spec"]["template"]
    assert pod["metadata"]["labels"].get("sidecar.istio.io/inject") == istio
    assert pod["metadata"]["annotations"]["linkerd.io/inject"] == "disabled"
    assert {"name": "GRPO_NETWORK_POLICIES", "value": "true"} in pod["spec"]["containers"][0]["env"]


@pytest.mark.acceptance
def test_packaged_chart_is_installed_upgraded_and_removed_without_harm_to_a_run(team, tmp_path):
    call(ROOT / "scripts/package_chart.sh", tmp_path, "registry.example.com/team")
    (package,) = tmp_path.glob("*.tgz")
    assert f"registry.example.com/team/grpo-operator:{VERSION}" in call("helm", "template", package).stdout
    holds = [gate.hold(team.volume, step) for step in (1, 3)]
    try:
        uninstall()
        install("networkPolicies=false", chart=package)
        team.apply(gate.CONFIG_MAP, team.manifest(rewards=[gate.REWARD]))
        team.until(gate.at_step(1))
        pod, first_leader = team.trainer_pod(0), leader()
        assert not team.get("networkpolicies")
        install("logLevel=DEBUG", chart=package)
        eventually(lambda: leader() not in ("", first_leader))
        eventually(lambda: team.get("networkpolicies"))
        holds[0].unlink()
        team.until(gate.at_step(3))
        uninstall()
        holds[1].unlink()
        team.kubectl("wait", f"pod/{pod}", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=300s")
    finally:
        install()
    status = team.until_phase("Succeeded")
    assert (status["attempt"]["number"], status["checkpoints"][-1]["step"]) == (1, 4)


@pytest.mark.acceptance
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
        uninstall()
        assert team.status()["phase"] == "Pending"
    finally:
        install()
    eventually(lambda: kubectl("get", "grpo/tiny", "-ojsonpath={.status}").stdout)
    kubectl("delete", "grpo/tiny")
