"""What the operator does for a run whose folder is in object storage."""

import asyncio
import json

import pytest

from controller.busy_world import HUB, MATH
from controller.every_pod import containers, templates
from controller.world import World
from grpo_api.reports import Result
from grpo_api.status import Checkpoint, Location, Status
from grpo_operator import naming
from grpo_operator.cache import Cache
from grpo_operator.cleanup.reconcile import CleanupReconciler
from grpo_operator.cluster import Key
from grpo_operator.kube import KubeCluster
from grpo_operator.local.shell import inherited
from grpo_operator.resources import sandbox
from support.runs import UID, make_run

S3 = {"url": "s3://bucket/runs/", "secretName": "s3"}
FOLDER = f"s3://bucket/runs/demo-{UID}"
ERASED = S3 | {"whenDeleted": "Delete"}


def variables(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def test_several_nodes_need_no_claim_and_side_jobs_go_to_any_node():
    world = World(storage=S3, workers={"nodes": 2}, benchmarks=MATH)
    world.start()
    world.progress(5, exports=[5])
    world.settle()
    assert world.status.storage.to_json() == {"folder": f"demo-{UID}", "url": FOLDER}
    assert (world.status.phase, len(world.of("Job", "job"))) == ("Running", 1)
    made = json.dumps([obj for obj in world.objects if obj["kind"] != "Pod"])
    assert ("ersistentVolumeClaim" in made, "podAffinity" in made) == (False, False)


@pytest.mark.parametrize("rollout", [{"engine": "Sidecar"}, {"engine": "Pool", "pool": {"replicas": 1}}])
def test_credentials_reach_only_the_containers_that_use_the_store(rollout):
    storage = S3 | {"serviceAccountName": "trainer"}
    code = [{"name": "code"}]
    run = make_run(
        storage=storage, hub=HUB, benchmarks=MATH, rewards=code, workers={"gpus": 1}, rollout=rollout
    )
    pods = templates(run)
    users = {"trainer", "check", "benchmark-0", "publish", "tidy"}
    assert {"router", "hub"} <= pods.keys()
    assert {name for name, pod in pods.items() if "serviceAccountName" in pod["spec"]} == users
    assert not any(pod["spec"]["automountServiceAccountToken"] for pod in pods.values())
    holders = [(name, c["name"]) for name, pod in pods.items() for c in containers(pod) if "'s3'" in str(c)]
    assert sorted(holders) == sorted((name, "pytorch" if name == "trainer" else "job") for name in users)


def test_sandbox_on_this_machine_inherits_no_key_of_the_store():
    shell = {"AWS_SECRET_ACCESS_KEY": "a", "GOOGLE_SERVICE_ACCOUNT_KEY": "b", "PATH": "/bin"}
    assert (inherited(shell, sandbox.CONTAINER), inherited(shell, "job")) == ({"PATH": "/bin"}, shell)


def test_preflight_waits_for_a_store_that_is_away_and_spends_no_retry():
    world = World(storage=S3, preflight={"enabled": True}, restarts={"limit": 0})
    for _ in range(3):
        (pod,) = world.start_pods(*world.wait(30).of("Job", "preflight"))
        world.fail(pod, "StorageUnavailable")
        running = world.settle().status.condition("Running")
        assert (world.status.phase, running.reason) == ("Pending", "StorageUnavailable")
        assert running.message.endswith("it broke")
    (pod,) = world.start_pods(*world.wait(30).of("Job", "preflight"))
    world.end(pod, 0, Result(checks=[]).encode().decode())
    assert (len(world.settle().of("Job", "trainer")), world.status.preflight.waiting) == (1, None)


@pytest.mark.parametrize(
    ("spec", "type_"), [({"hub": HUB}, "Published"), ({"benchmarks": MATH}, "Benchmarked")]
)
def test_side_jobs_wait_for_a_store_that_is_away_however_long(spec, type_):
    world = World(storage=S3, restarts={"limit": 0}, **spec)
    world.finish(world.start())
    for _ in range(8):
        for job in world.wait(1).of("Job", "job"):
            world.fail(*world.start_pods(job), "StorageUnavailable")
        assert world.settle().status.condition(type_).reason == "StorageUnavailable"
        world.wait(86400)
    assert (world.status.phase, world.status.failed_benchmarks) == ("Finishing", 0)


def finished_in_a_store():
    export = Checkpoint(step=4, path="exports/step-000000004")
    place = Location(folder="warm-1", url="s3://bucket/runs/warm-1")
    return {"status": Status(phase="Succeeded", storage=place, checkpoints=[export]).to_json()}


def test_export_of_another_run_is_fetched_with_the_runs_own_credentials():
    model = {"name": None, "fromRun": {"name": "warm", "export": "Final"}}
    stored, on_volume = World(model=model, storage=S3), World(model=model)
    stored.source = on_volume.source = finished_in_a_store()
    (job,) = stored.settle().of("Job", "trainer")
    found = variables(job["spec"]["template"]["spec"]["containers"][0])
    assert found["GRPO_MODEL_URL"] == "s3://bucket/runs/warm-1/exports/step-000000004"
    assert (on_volume.settle().reason, on_volume.of("Job")) == ("SourceOutOfReach", [])


def test_clean_up_job_waits_with_no_pod_and_no_owner_and_follows_the_spec():
    world = World(storage=ERASED)
    (job,) = world.settle().of("Job", "cleanup")
    assert (job["spec"]["parallelism"], "ownerReferences" in job["metadata"]) == (0, False)
    assert variables(job["spec"]["template"]["spec"]["containers"][0])["GRPO_STORAGE_URL"] == FOLDER
    world.edit(storage=S3)
    assert world.settle().of("Job", "cleanup") == []


class Api:
    """Stands in for the API server, with one run and what is left of its children."""

    def __init__(self, run, children):
        self.run, self.children, self.calls = run, children, []

    async def get(self, path, query=None):
        if query is None:
            return self.run
        return {"items": [each for each in self.children if path.endswith(f"/{each['kind'].lower()}s")]}

    async def call(self, method, path, body, **_):
        self.calls.append((method, body.get("spec")))


def _child(kind, **metadata):
    labels = {naming.COMPONENT_LABEL: "trainer"}
    return {"kind": kind, "metadata": {"name": "left", "labels": labels, **metadata}, "spec": {}}


@pytest.mark.parametrize(
    ("run_uid", "children", "calls", "delay"),
    [
        (UID, [], [], None),
        (None, [], [("PATCH", {"parallelism": 1})], None),
        ("a-new-run-of-that-name", [], [("PATCH", {"parallelism": 1})], None),
        (None, [_child("Pod")], [], 5),
        (None, [_child("ConfigMap", ownerReferences=[{"uid": UID}])], [], 5),
        (None, [_child("ConfigMap")], [("DELETE", None)], None),
    ],
)
def test_clean_up_starts_only_once_the_run_and_its_pods_have_gone(run_uid, children, calls, delay):
    """The operator's cache has not seen the run, as after a restart."""
    (job,) = World(storage=ERASED).settle().of("Job", "cleanup")
    api = Api(run_uid and {"metadata": {"uid": run_uid}}, [job, *children])
    cluster = KubeCluster(api, cache := Cache(), ["Job"])
    assert cache.note(job, is_deleted=False).keys == [key := Key("team", "demo")]
    assert (asyncio.run(CleanupReconciler(cluster).reconcile(key)), api.calls) == (delay, calls)
