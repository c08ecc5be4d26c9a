"""A managed cluster as it comes: a tainted node, quotas, and volumes that ignore fsGroup."""

import json

import pytest
import yaml

from cluster.harness import GPU_TAINT, NODE_IP, SYSTEM, kubectl
from cluster.inputs import data_folder, secret
from controller.every_pod import templates
from grpo_api.reports import result_limit
from grpo_cli import manifests
from support.hub_standin import WRITE_TOKEN, running_hub
from support.local import condition, eventually
from support.runs import ROOT, UID, make_run, merged

pytestmark = pytest.mark.cluster

ON = {"enabled": True}


def pods_of(run):
    placed = run.model_copy(update={"metadata": run.metadata.model_copy(update={"uid": UID})})
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": f"{name}-"}, "spec": pod["spec"]}
        for backend in ("Job", "PyTorchJob")
        for name, pod in templates(placed, backend).items()
    ]


def refusals(team, pods):
    return team.kubectl("create", "--dry-run=server", "-f-", objects=pods, check=False).stderr


def test_every_pod_of_every_example_is_admitted(team):
    files = sorted(ROOT.glob("examples/*.yaml"))
    runs = [run for file in files for run in manifests.load(file).runs[:1]]
    pods = [pod for run in runs for pod in pods_of(run)]
    assert refusals(team, pods) == ""
    del pods[0]["spec"]["containers"][0]["resources"]
    assert "failed quota" in refusals(team, pods[:1])


def test_quota_on_limits_shows_in_the_status_and_is_met_by_a_limit_range(team):
    team.add_quota("limits", {"limits.cpu": "1k", "limits.memory": "10Ti"})
    team.apply(team.manifest(preflight=ON))
    assert "ResourceQuota" in condition(team.until_reason("WaitingForPods"), "Running")["message"]
    team.kubectl("delete", "grpo/tiny")
    limits = {"limits": [{"type": "Container", "default": {"cpu": "8", "memory": "32Gi"}}]}
    team.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "all"}, "spec": limits})
    run = make_run(
        workers={"nodes": 2, "gpus": 2, "resources": {"limits": {"cpu": 16, "memory": "128Gi"}}},
        rewards=[{"name": "code"}],
        hub={"repo": "org/model", "secretName": "hf"},
        benchmarks=[{"name": "lcb_v4"}],
    )
    eventually(lambda: refusals(team, pods_of(run)) == "", 30)


def selected(namespace, selector):
    terms = [f"{key}={value}" for key, value in selector["matchLabels"].items()]
    terms += [
        f"{rule['key']} in ({','.join(rule['values'])})" for rule in selector.get("matchExpressions", ())
    ]
    return kubectl("-n", namespace, "get", "pods", "-oname", "-l", ",".join(terms)).stdout.split()


@pytest.mark.acceptance
def test_run_with_a_gpu_needs_no_toleration_for_any_of_its_pods(team, tmp_path):
    data = data_folder(tmp_path / "data")
    # The node's GPUs are not real, so the benchmark that holds one computes on the CPU.
    (data / "sitecustomize.py").write_text(
        "import sys\nsys.argv = [each.replace('--gpus=1', '--gpus=0') for each in sys.argv]"
    )
    team.share(data)
    on_gpu = {"name": "lcb", "path": f"{data}/lcb.jsonl", "samples": 1, "maxCompletionTokens": 8, "gpus": 1}
    with running_hub(NODE_IP) as hub:
        env = [{"name": "HF_ENDPOINT", "value": hub.url}, {"name": "HF_HUB_DISABLE_XET", "value": "1"}]
        run = team.manifest(
            python_path=[str(data)],
            workers={"tolerations": None, "resources": None, "image": "localhost/grpo-trainer-cpu:dev"},
            preflight=ON,
            training={"maxSteps": 3},
            checkpoints={"every": 1, "keep": 1},
            hub={"repo": "tester/tiny", "secretName": "hf", "publisher": {"env": env}},
            benchmarks=[on_gpu],
            sandbox={"replicas": 1, "workers": 1, "resources": {"requests": {"cpu": "100m"}}},
        )
        team.apply(secret("hf", HF_TOKEN=WRITE_TOKEN), run)
        team.until_phase("Running")
        (policy,) = team.get("networkpolicies", "-lapp.kubernetes.io/component=network")
        ranks, operator = (rule["from"][0] for rule in policy["spec"]["ingress"])
        trainer = f"pod/{team.trainer_pod(0)}"
        assert trainer in selected(team.name, policy["spec"]["podSelector"])
        assert selected(team.name, ranks["podSelector"]) == [trainer]
        assert (
            operator["namespaceSelector"]["matchLabels"].items()
            <= team.get("ns", SYSTEM)["metadata"]["labels"].items()
        )
        assert len(selected(SYSTEM, operator["podSelector"])) >= 2
        status = team.until_phase("Succeeded")
    assert condition(status, "Benchmarked")["status"] == "True"
    scheduled = [event for event in team.get("events") if event["reason"] == "Scheduled"]
    parts = {event["involvedObject"]["name"].split("-")[2] for event in scheduled}
    assert parts >= {"sandbox", "hub", "check", "a1", "b0", "push1", "final", "tidy"}
    guarded = [event for event in scheduled if "-sandbox-" not in event["involvedObject"]["name"]]
    assert all(
        int(policy["metadata"]["resourceVersion"]) < int(event["involvedObject"]["resourceVersion"])
        for event in guarded
    )


def test_run_with_no_gpu_stays_off_the_tainted_node(team):
    team.apply(team.manifest(workers={"tolerations": None}))
    team.until(lambda status: "taint" in condition(status, "Running").get("message", ""), seconds=120)


@pytest.mark.parametrize("is_checked", [True, False], ids=["preflight", "trainer"])
def test_volume_that_ignores_fs_group_fails_with_the_fix(team, is_checked):
    team.volume.chmod(0o755)
    team.claim("shared", team.volume)
    storage = {"className": None, "existingClaim": "shared"}
    team.apply(team.manifest(preflight={"enabled": is_checked}, storage=storage))
    status = team.until_phase("Failed")
    failed = condition(status, "Failed")
    assert (failed["reason"], "attempt" in status) == ("VolumeNotWritable", not is_checked)
    assert "chown 65532:65532" in failed["message"]


def test_kubelet_cuts_termination_messages_where_we_expect(team):
    spec = templates(make_run())["check"]["spec"]
    container = {
        "securityContext": spec["containers"][0]["securityContext"],
        "image": "localhost/grpo-operator:dev",
        "command": ["sh", "-c", "printf %04096d 0 >/dev/termination-log"],
        "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}},
    }
    own = {
        "initContainers": [container | {"name": f"before-{number}"} for number in range(4)],
        "containers": [container | {"name": "main"}],
        "tolerations": [GPU_TAINT],
        "volumes": [],
    }
    team.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "five"}, "spec": spec | own})
    team.kubectl("wait", "pod/five", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=300s")
    (status,) = team.get("pod/five")["status"]["containerStatuses"]
    assert len(status["state"]["terminated"]["message"]) == result_limit(5) == 2457


LONGER = [
    pytest.param(name, marks=pytest.mark.acceptance)
    for name in (
        "minimal",
        "mixture",
        "own-environment",
        "own-workflow",
        "retriever",
        "sft-then-grpo",
        "sweep",
    )
]


@pytest.mark.parametrize("name", ["quickstart", *LONGER])
def test_example_finishes(team, tiny_model, tiny_encoder, name):
    """With a tiny model in place of the Hub's, which this cluster cannot reach."""
    team.share(tiny_encoder)
    own = {"storage": {"className": team.name}, "workers": team.mounts | {"tolerations": [GPU_TAINT]}}
    documents = list(yaml.safe_load_all((ROOT / f"examples/{name}.yaml").read_text()))
    runs = [each for each in documents if each["kind"] != "ConfigMap"]
    for document in documents:
        if document["kind"] == "ConfigMap":
            team.apply(document)
            continue
        holder = document["spec"]["template"] if document["kind"] == "GRPOSweep" else document
        model = tiny_encoder if document["kind"] == "RetrieverRun" else tiny_model
        changes = own | ({"model": {"name": str(model)}} if "name" in holder["spec"]["model"] else {})
        holder["spec"] = merged(holder["spec"], changes)
        team.add_volume()
        if document["kind"] == "GRPOSweep":  # two of its six runs, since the node has room for few pods
            document["spec"]["grid"] = document["spec"]["grid"][:1]
            team.add_volume()
        team.apply(document)
    for run in runs:
        which = f"{run['kind']}/{run['metadata']['name']}"
        team.kubectl("wait", which, "--for=jsonpath={.status.completionTime}", "--timeout=590s")
        status = team.get(which)["status"]
        assert (status["phase"], status.get("failedBenchmarks", 0)) == ("Succeeded", 0), json.dumps(status)
