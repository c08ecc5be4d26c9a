import json
import subprocess
import sys

import pytest

from grpo_api.run import MAX_NAME_CHARS, GRPORun
from grpo_operator import naming
from grpo_operator.local.containers import expand
from grpo_operator.plan import first_objects
from grpo_operator.resources.workloads import attempt_objects
from grpo_operator.settings import Settings
from support.runs import make_run

GPU_RUN = {"workers": {"nodes": 2, "gpus": 6}, "rollout": {"gpus": 2}}


def objects(backend="Job", **spec):
    return {obj["kind"]: obj for obj in first_objects(make_run(**spec), backend, Settings())}


def pod(**spec):
    return objects(**spec)["Job"]["spec"]["template"]["spec"]


def env(container):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in container["env"]}


def test_trainer_and_sidecar_have_gpus_of_their_own():
    spec = pod(**GPU_RUN)
    (trainer,), (sidecar,) = spec["containers"], spec["initContainers"]
    assert [c["resources"]["limits"]["nvidia.com/gpu"] for c in (trainer, sidecar)] == [6, 2]
    assert sidecar["restartPolicy"] == "Always"
    assert {"--host=127.0.0.1", "--data-parallel-size=2"} <= set(sidecar["command"])
    assert "--nproc-per-node=6" in trainer["command"]
    assert spec["automountServiceAccountToken"] is False


@pytest.mark.parametrize(("gpus", "cpu", "threads"), [(8, "64", "8"), (8, "4", "1"), (0, "2500m", "2")])
def test_ranks_share_the_cores_that_their_pod_asks_for(gpus, cpu, threads):
    (trainer,) = pod(workers={"gpus": gpus, "resources": {"requests": {"cpu": cpu}}})["containers"]
    assert env(trainer)["OMP_NUM_THREADS"] == threads


def test_weights_volume_is_counted_in_the_trainers_memory():
    resources = {"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}}
    spec = pod(
        workers={"resources": resources}, rollout={"engine": "Sidecar", "sidecar": {"weightsSize": "1Gi"}}
    )
    assert spec["containers"][0]["resources"] == {
        "requests": {"cpu": "100m", "memory": "2048Mi"},
        "limits": {"memory": "3072Mi"},
    }


def test_users_settings_reach_the_pod_and_cannot_hide_it():
    toleration, data = {"key": "gpu", "operator": "Exists"}, {"name": "data", "emptyDir": {}}
    workers = {
        "image": "mine",
        "imagePullSecrets": [{"name": "registry"}],
        "env": [{"name": "HOME", "value": "/home"}],
        "labels": {"team": "rl", naming.UID_LABEL: "forged"},
        "annotations": {"networks": "ib0"},
        "volumes": [data],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "podSecurityContext": {"runAsUser": 1000},
        "affinity": {"nodeAffinity": {}},
        "tolerations": [toleration],
        "priorityClassName": "high",
    }
    template = objects(workers=workers, rollout={"engine": "Sidecar"})["Job"]["spec"]["template"]
    spec, labels = template["spec"], template["metadata"]["labels"]
    assert (labels["team"], labels[naming.UID_LABEL]) == ("rl", make_run().metadata.uid)
    assert template["metadata"]["annotations"]["networks"] == "ib0"
    assert (spec["tolerations"], spec["priorityClassName"]) == ([toleration], "high")
    assert ("nodeAffinity" in spec["affinity"], spec["imagePullSecrets"]) == (True, [{"name": "registry"}])
    assert (spec["securityContext"]["runAsUser"], spec["securityContext"]["runAsNonRoot"]) == (1000, True)
    assert data in spec["volumes"]
    for container in (*spec["containers"], *spec["initContainers"]):
        assert (container["image"], env(container)["HOME"]) == ("mine", "/home")
        assert container["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"]}
        assert {"name": "data", "mountPath": "/data"} in container["volumeMounts"]


@pytest.mark.parametrize("is_read_only", [True, False])
def test_root_file_system_is_read_only_unless_asked_and_home_is_a_volume(is_read_only):
    own = {} if is_read_only else {"securityContext": {"readOnlyRootFilesystem": False}}
    spec = pod(workers=own, rollout={"engine": "Sidecar"})
    for container in (*spec["containers"], *spec["initContainers"]):
        assert container["securityContext"]["readOnlyRootFilesystem"] is is_read_only
        assert env(container)["HOME"] in [mount["mountPath"] for mount in container["volumeMounts"]]


def test_model_cache_and_read_token_reach_both_containers():
    spec = pod(**GPU_RUN, storage={"modelCacheClaim": "models"}, hub={"readSecretName": "hf"})
    assert {"name": "grpo-cache", "persistentVolumeClaim": {"claimName": "models"}} in spec["volumes"]
    for container in (*spec["containers"], *spec["initContainers"]):
        assert env(container)["HF_HUB_CACHE"].startswith("/grpo/cache/")
        assert env(container)["HF_TOKEN"] == {"secretKeyRef": {"name": "hf", "key": "HF_TOKEN"}}


def test_users_text_is_not_expanded_by_kubernetes():
    name = "/models/$(HF_TOKEN)"
    (sidecar,) = pod(model={"name": name}, rollout={"engine": "Sidecar"})["initContainers"]
    assert expand(sidecar["command"][sidecar["command"].index("serve") + 1], {"HF_TOKEN": "secret"}) == name


def test_sessions_alone_bring_a_router_with_their_limits_and_room_for_them():
    limits = {"perReplica": 10, "memoryMib": 2048, "diskMib": 7, "idleSeconds": 9}
    built = objects(sandbox={"sessions": limits, "workers": 3})
    [router] = built["Deployment"]["spec"]["template"]["spec"]["containers"]
    flags = ["--sessions=10", "--session-memory-mib=2048", "--session-disk-mib=7", "--session-idle-seconds=9"]
    assert set(flags) <= set(router["command"])
    assert router["resources"]["requests"]["memory"] == f"{512 + 3 * 2048 + 10 * 16}Mi"
    assert "GRPO_SANDBOX_TOKEN" in json.dumps(built["Job"])
    assert "--session" not in json.dumps(objects(rewards=[{"name": "code"}]))


@pytest.mark.parametrize(("name", "plays"), [("environment", True), ("aime24", False)])
def test_only_benchmarks_that_play_get_the_router_for_sessions(name, plays):
    rules = {"environment": {"mix": [{"name": "sokoban"}]}} if plays else {}
    spec = make_run(sandbox={"sessions": {}}, benchmarks=[{"name": name, **rules}]).spec
    assert spec.runs_code_for(spec.benchmarks[0]) == plays


def test_e2b_key_reaches_the_router_alone():
    built = objects(rewards=[{"name": "code"}], sandbox={"provider": "E2B", "secretName": "e2b"})
    assert [kind for kind, obj in built.items() if "E2B_API_KEY" in json.dumps(obj)] == ["Deployment"]


@pytest.mark.parametrize(("policy", "is_owned"), [(None, False), ("Delete", True)])
def test_claim_outlives_the_run_unless_asked(policy, is_owned):
    owned = {
        k: "ownerReferences" in o["metadata"] for k, o in objects(storage={"whenDeleted": policy}).items()
    }
    assert owned.pop("PersistentVolumeClaim") == is_owned
    assert owned == dict.fromkeys(("NetworkPolicy", "ConfigMap", "Service", "Job"), True)


def test_new_run_with_an_old_name_shares_no_child_and_no_folder():
    old, new = make_run(uid="old"), make_run(uid="new")
    names = [{obj["metadata"]["name"] for obj in first_objects(run, "Job", Settings())} for run in (old, new)]
    assert not names[0] & names[1]
    assert naming.folder_name(old) != naming.folder_name(new)


def test_longest_name_leaves_room_for_the_last_workers_service():
    run = make_run("a" * MAX_NAME_CHARS, workers={"nodes": 512})
    job = attempt_objects(run, 9999, "PyTorchJob", Settings())[-1]
    assert len(f"{job['metadata']['name']}-worker-510") <= 63


@pytest.mark.parametrize(("nodes", "replicas"), [(1, {"Master": 1}), (3, {"Master": 1, "Worker": 2})])
def test_pytorchjob_has_one_master_and_retries_nothing(nodes, replicas):
    roles = objects("PyTorchJob", workers={"nodes": nodes})["PyTorchJob"]["spec"]["pytorchReplicaSpecs"]
    assert {role: spec["replicas"] for role, spec in roles.items()} == replicas
    assert {spec["restartPolicy"] for spec in roles.values()} == {"Never"}


def test_pytorchjob_worker_waits_an_hour_for_its_master_while_its_sidecar_starts():
    workers = {"resources": {"limits": {"cpu": "8", "rdma/ib": 1}}} | GPU_RUN["workers"]
    job = objects("PyTorchJob", workers=workers)["PyTorchJob"]
    master, worker = (role["template"]["spec"] for role in job["spec"]["pytorchReplicaSpecs"].values())
    *sidecars, wait = worker["initContainers"]
    assert (sidecars, wait["resources"]["limits"]) == (master["initContainers"], {"cpu": "8"})
    assert wait["securityContext"] == worker["containers"][0]["securityContext"]
    _, *program, name, seconds = wait["command"]
    assert (name, seconds) == (f"{job['metadata']['name']}-master-0", "3600")
    # An empty name is refused without asking any name server.
    ends = [subprocess.run([sys.executable, *program, host, "0"]).returncode for host in ("127.0.0.1", "")]
    assert ends == [0, 1]


def test_pods_read_the_same_spec_back():
    text = objects(**GPU_RUN)["ConfigMap"]["data"]["run.json"]
    assert GRPORun.model_validate_json(text).spec == make_run(**GPU_RUN).spec
