"""A pool of servers: its pods, and its life beside an attempt."""

import json
from dataclasses import replace

import pytest

from controller.every_pod import containers, templates
from controller.world import World
from grpo_operator.causes import Cause
from grpo_operator.cluster import Rejected
from grpo_operator.plan import plan
from grpo_operator.status import events
from support.runs import make_run, merged

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
SPOT = {"key": "spot", "operator": "Exists"}
UNPLACED = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "0/3 nodes have a GPU"}]}
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def pooled(pool=None, **spec):
    return merged({"rollout": {"engine": "Pool", "pool": {"replicas": 2} | (pool or {})}}, spec)


def env(container):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in container["env"]}


def running(**spec):
    world = World(**pooled(**spec))
    return world, world.start()


def server_of(world):
    (deployment,) = world.of("Deployment", "pool")
    return deployment["spec"]["template"]["spec"]["containers"][0]


def add_servers(world, *statuses):
    """Plays the Deployment's controller and the kubelet. Returns the condition that follows."""
    (deployment,) = world.of("Deployment", "pool")
    for status in statuses:
        labels = deployment["spec"]["template"]["metadata"]["labels"]
        metadata = {"name": f"server-{len(world.objects)}", "labels": labels}
        world.objects.append({"kind": "Pod", "owner": deployment, "metadata": metadata, "status": status})
    return world.settle().status.condition("PoolReady")


def crashed(state, **ending):
    died = {"terminated": {"exitCode": 1, **ending}}
    return {"phase": "Running", "containerStatuses": [{"name": "vllm", "state": state, "lastState": died}]}


@pytest.mark.parametrize(("backend", "host"), [("Job", "{0}-0.{0}"), ("PyTorchJob", "{0}-master-0")])
def test_server_is_told_where_rank_0_listens_and_shares_its_token(backend, host):
    pods = templates(make_run(**pooled()), backend)
    (server,), (trainer,) = containers(pods["server"]), containers(pods.get("trainer") or pods["master"])
    attempt = next(
        v["configMap"]["name"]
        for v in (pods.get("trainer") or pods["master"])["spec"]["volumes"]
        if "configMap" in v
    )
    assert env(server)["GRPO_POOL_URL"] == f"http://{host.format(attempt)}:{env(trainer)['GRPO_POOL_PORT']}"
    assert env(server)["GRPO_POOL_TOKEN"] == env(trainer)["GRPO_POOL_TOKEN"]
    assert "secretKeyRef" in env(server)["GRPO_POOL_TOKEN"]
    for container in (server, trainer):
        assert env(container)["GRPO_WEIGHTS_DIR"] in [each["mountPath"] for each in container["volumeMounts"]]


@pytest.mark.parametrize("overlap", [False, True])
def test_server_has_the_sidecars_flags_without_the_revision(overlap):
    shared = {"workers": {"gpus": 1}, "rollout": {"tensorParallel": 2, "overlap": overlap}}
    (server,) = containers(templates(make_run(**pooled({"gpus": 4}, **shared)))["server"])
    sidecar, _ = containers(templates(make_run(**merged(shared, {"rollout": {"gpus": 4}})))["trainer"])
    of_server, of_sidecar = ({f for f in c["command"] if f.startswith("--")} for c in (server, sidecar))
    assert of_server == of_sidecar - {"--revision=main"}
    assert {"--host=127.0.0.1", "--data-parallel-size=2"} <= of_server
    assert ("--scheduling-policy=priority" in of_server) == overlap


def test_server_gets_nothing_of_the_trainers_secrets_volumes_nodes_or_queue():
    workers = {
        "gpus": 1,
        "image": "mine",
        "runtimeClassName": "nvidia",
        "env": [{"name": "PRIVATE", "value": "1"}],
        "nodeSelector": {"gpu": "h100"},
        "labels": {"team": "rl", QUEUE_LABEL: "gpus"},
    }
    spec = pooled(workers=workers, hub={"readSecretName": "hf"}, scheduling={"queueName": "gpus"})
    pod = templates(make_run(**spec))["server"]
    text = json.dumps(pod)
    assert [
        word for word in ("PRIVATE", "HF_TOKEN", "Claim", "configMap", "h100", "kueue") if word in text
    ] == []
    assert (pod["metadata"]["labels"]["team"], pod["spec"]["runtimeClassName"]) == ("rl", "nvidia")
    assert containers(pod)[0]["image"] == "mine"


def test_pool_has_its_own_gpus_and_place():
    own = {
        "gpus": 2,
        "gpuResourceName": "amd.com/gpu",
        "nodeSelector": {"kind": "spot"},
        "tolerations": [SPOT],
        "priorityClassName": "low",
    }
    run = make_run(**pooled(own, workers={"gpus": 8, "priorityClassName": "high"}))
    pod = templates(run)["server"]["spec"]
    assert (pod["nodeSelector"], pod["priorityClassName"]) == ({"kind": "spot"}, "low")
    assert [each["key"] for each in pod["tolerations"]] == ["spot", "amd.com/gpu"]
    assert (pod["containers"][0]["resources"]["limits"], run.spec.total_gpus) == ({"amd.com/gpu": 2}, 12)


def test_token_is_made_with_the_workload_and_the_pool_once_every_trainer_has_a_node():
    world = World(**pooled(scheduling={"queueName": "team"}, workers={"nodes": 2}))
    (token,) = world.step().tokens
    assert token.secret(world.run, "x")["stringData"] == {"GRPO_POOL_TOKEN": "x"}
    assert (world.settle().reason, world.of("Deployment")) == ("Queued", [])
    first, second = world.start_pods()
    first["status"], second["status"] = {"conditions": [{"type": "PodScheduled", "status": "True"}]}, UNPLACED
    assert (world.settle().reason, world.of("Deployment")) == ("Unschedulable", [])
    second["status"] = first["status"]
    assert [each["spec"]["replicas"] for each in world.settle().of("Deployment")] == [2]


def test_lost_token_is_replaced_and_so_are_the_trainers_that_hold_it():
    world, _ = running()
    name = env(server_of(world))["GRPO_POOL_TOKEN"]["secretKeyRef"]["name"]
    assert world.plan().tokens == []
    waiting = {"reason": "CreateContainerConfigError", "message": f'secret "{name}" not found'}
    labels = world.of("Deployment")[0]["metadata"]["labels"]
    status = {"containerStatuses": [{"name": "vllm", "state": {"waiting": waiting}}]}
    world.objects.append({"kind": "Pod", "metadata": {"name": "server", "labels": labels}, "status": status})
    assert [list(map(world.behind, token.holders)) for token in world.plan().tokens] == [world.of("Job")]


ENDINGS = {
    "suspended": lambda world, _: world.edit(**pooled(suspend=True)),
    "sent back": lambda world, _: world.of("Job")[0]["spec"].update(suspend=True),
    "crashed": lambda world, pods: world.fail(pods[0]),
    "failed": lambda world, pods: world.fail(pods[0], "InvalidData", is_retryable=False),
    "finished": lambda world, pods: world.finish(pods),
}


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_pool_is_released_with_its_attempt(end):
    world, pods = running()
    add_servers(world, READY, READY)
    end(world, pods)
    world.settle()
    for pod in world.of("Pod", "trainer"):
        world.remove(pod)
    status = world.settle().status
    assert (world.of("Deployment"), status.pool, status.condition("PoolReady")) == ([], None, None)


def test_pool_stays_while_suspended_trainers_may_still_save():
    world, _ = running()
    world.edit(**pooled(suspend=True))
    assert [obj for obj in world.step().delete if obj.kind == "Deployment"] == []
    assert world.status.last_interruption.reason == "Suspended"


def test_next_attempt_gets_a_pool_of_its_own():
    world, pods = running()
    first = env(server_of(world))["GRPO_POOL_URL"]
    world.fail(pods[0])
    world.settle().wait(60).start()
    assert env(server_of(world))["GRPO_POOL_URL"] == first.replace("-a1", "-a2")


def test_pool_is_resized_and_moved_under_a_running_attempt():
    world, _ = running()
    (job,) = world.of("Job")
    world.edit(**pooled({"replicas": 5, "nodeSelector": {"kind": "spot"}}))
    (deployment,) = world.settle().of("Deployment")
    assert (deployment["spec"]["replicas"], world.status.pool.replicas) == (5, 5)
    assert deployment["spec"]["template"]["spec"]["nodeSelector"] == {"kind": "spot"}
    assert (world.of("Job"), world.status.phase, world.status.last_interruption) == ([job], "Running", None)


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize(("change", "is_kept"), [({"replicas": 5}, True), ({"timeoutSeconds": 5}, False)])
def test_resizing_keeps_the_place_in_the_queue_and_the_checks(is_checked, change, is_kept):
    spec = {"scheduling": {"queueName": "team"}, "preflight": {"enabled": is_checked}}
    world = World(**pooled(**spec)).settle()
    jobs = world.of("Job")
    world.edit(**pooled(change, **spec))
    assert (world.settle().of("Job") == jobs) == is_kept


def test_servers_keep_to_the_image_and_the_scheduling_of_their_attempt():
    world, _ = running(rollout={"overlap": True})
    before = server_of(world)
    world.settings = replace(world.settings, cpu_image="upgraded")
    world.edit(**pooled())
    assert server_of(world.settle()) == before


def test_status_counts_the_ready_servers_and_no_pod_of_the_past():
    world, _ = running()
    evicted = {"phase": "Failed", "reason": "Evicted"}
    assert add_servers(world, READY, {}).reason == "ServersStarting"
    assert world.status.pool.to_json() == {"ready": 1, "replicas": 2}
    found = add_servers(world, evicted, READY)
    assert (found.status, found.message) == ("True", "2 of 2 servers are ready.")


@pytest.mark.parametrize(
    ("status", "reason", "words"),
    [
        (UNPLACED, "Unschedulable", "0/3 nodes have a GPU"),
        (crashed({"running": {}}, message="ValueError: bad flag"), "ServerFailed", "bad flag"),
        (
            crashed({"waiting": {"reason": "CrashLoopBackOff"}}, message="bad flag"),
            "ServerFailed",
            "bad flag",
        ),
        (crashed({"running": {}}, reason="OOMKilled"), "OutOfMemory", "spec.rollout.pool.resources"),
        (crashed({"running": {}}, message="CUDA out of memory"), "OutOfMemory", "rollout.pool.gpus"),
        ({"phase": "Failed", "reason": "Evicted", "message": "low on disk"}, "ServerFailed", "low on disk"),
    ],
)
def test_server_in_trouble_is_explained_and_ends_nothing(status, reason, words):
    world, _ = running()
    before = world.status
    found = add_servers(world, status)
    assert (found.status, found.reason, words in found.message) == ("False", reason, True)
    assert [(event.reason, event.is_warning) for event in events(before, world.status)] == [(reason, True)]
    assert (world.status.phase, world.status.last_interruption) == ("Running", None)


def test_refusal_of_the_pods_or_of_the_deployment_is_passed_on():
    world, _ = running()
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    world.of("Deployment")[0]["status"] = {"conditions": [failure]}
    assert "exceeded quota" in add_servers(world).message
    world.edit(**pooled({"affinity": {"typo": 1}}))
    observed = world.observed(rejection=Cause(Rejected.reason, "unknown field typo"))
    status = plan(world.run, observed, world.settings, now=world.now).status
    assert (status.phase, status.condition("PoolReady").reason) == ("Running", "Rejected")
