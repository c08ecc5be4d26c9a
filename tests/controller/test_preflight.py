"""What comes before the first attempt: another run's export, and the checks."""

import pytest

from controller.world import World
from grpo_api.preflight import Check
from grpo_api.reports import Result
from grpo_operator.status import events

ON = {"enabled": True}
HUB = {"repo": "org/model", "secretName": "hf"}
ERROR = Check(name="data", level="Error", reason="MissingColumn", message="No such column.")
WARNING = Check(name="memory", level="Warning", reason="Tight", message="It may not fit.")
PASSED = Check(name="model", level="Passed", reason="Readable", message="")


def pod_spec(job):
    return job["spec"]["template"]["spec"]


def variables(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


def answer(world, *checks):
    (job,) = world.settle().of("Job", "preflight")
    (pod,) = world.start_pods(job)
    world.end(pod, 0, Result(checks=list(checks)).encode().decode())
    return job


def test_no_gpu_is_asked_for_until_both_jobs_have_passed():
    rewards = [{"name": "custom", "function": "mine:score", "configMap": "mine"}]
    world = World(preflight=ON, hub=HUB, workers={"gpus": 8}, rewards=rewards)
    first, second = answer(world, PASSED), answer(world, PASSED, WARNING)
    assert (world.reason, world.of("Job", "trainer")) == ("Checking", [])
    assert ["HF_TOKEN" in str(job) for job in (first, second)] == [True, False]
    assert ["'mine'" in str(pod_spec(job)["volumes"]) for job in (first, second)] == [False, True]
    assert "nvidia.com/gpu" not in str([pod_spec(job)["containers"] for job in (first, second)])
    before = world.status
    assert len(world.settle().of("Job", "trainer")) == 1
    assert (world.of("Job", "preflight"), world.status.preflight.checks) == ([], [WARNING])
    assert world.status.condition("Checked").reason == "PassedWithWarnings"
    assert "Tight" in [event.reason for event in events(before, world.status)]


def test_error_ends_the_run_and_keeps_the_log():
    world = World(preflight=ON, hub={}, benchmarks=[{"name": "aime24"}])
    answer(world, ERROR, WARNING)
    failed = world.settle().status.condition("Failed")
    assert (failed.reason, failed.message) == ("MissingColumn", "Preflight: No such column.")
    assert world.status.is_settled
    assert [name for kind, name in world.created if kind == "Job"] == [world.of("Job")[0]["metadata"]["name"]]


def test_lost_status_write_runs_no_job_twice():
    world = World(preflight=ON, hub=HUB)
    for _ in range(2):
        answer(world, PASSED)
        world.step(writes_status=False)
    world.settle()
    assert len(world.created) == len(set(world.created))
    assert world.status.attempt.number == 1


def test_outage_is_tried_again_up_to_the_limit_and_eviction_is_free():
    world = World(preflight=ON, restarts={"limit": 1})
    (pod,) = world.settle().start_pods(world.of("Job")[0])
    pod["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
    for seconds in (0, 10):
        world.fail(world.wait(seconds).start_pods(world.of("Job")[0])[0], "Outage")
        assert seconds or world.settle().of("Job") == []
    assert (world.settle().status.phase, world.reason) == ("Failed", "Outage")


@pytest.mark.parametrize("has_told", [False, True])
def test_timeout_counts_as_a_failure_though_it_deletes_the_pod(has_told):
    world = World(preflight=ON | {"timeoutSeconds": 60}, restarts={"limit": 0})
    (job,) = world.settle().of("Job")
    (pod,) = world.start_pods(job)
    told = {"conditions": [{"type": "FailureTarget", "status": "True", "reason": "DeadlineExceeded"}]}
    job["status"] = told if has_told else {"startTime": world.now.isoformat()}
    pod["metadata"]["deletionTimestamp"] = world.now.isoformat()
    assert (world.wait(60).status.phase, world.reason) == ("Failed", "TimedOut")


def test_changed_spec_is_checked_anew_but_a_suspension_is_no_change():
    world = World(preflight=ON, scheduling={"queueName": "team"})
    assert world.settle().reason == "Queued"
    answer(world, PASSED)
    world.settle().edit(preflight=ON, scheduling={"queueName": "team"}, suspend=True)
    world.settle().edit(preflight=ON, scheduling={"queueName": "team"})
    assert world.settle().of("Job", "preflight") == []
    world.edit(preflight=ON, dataset={"promptColumn": "other"})
    assert [len(world.settle().of("Job", part)) for part in ("preflight", "trainer")] == [1, 0]


@pytest.mark.parametrize(("nodes", "is_mounted"), [(1, False), (2, True)])
def test_volume_that_could_be_made_on_the_wrong_node_is_not_mounted(nodes, is_mounted):
    pod = pod_spec(World(preflight=ON, workers={"nodes": nodes}).settle().of("Job")[0])
    assert ("persistentVolumeClaim" in pod["volumes"][0]) == is_mounted
    assert ("--no-volume" in pod["containers"][0]["command"]) != is_mounted


def test_checks_wait_for_the_sandbox():
    world = World(preflight=ON, rewards=[{"name": "binary_code"}]).settle()
    assert (world.reason, world.of("Job")) == ("SandboxStarting", [])


SOURCE = {
    "phase": "Succeeded",
    "storage": {"claimName": "theirs", "folder": "warm-1"},
    "checkpoints": [{"step": 0}, {"step": 5, "path": "exports/5"}, {"step": 9, "path": "exports/9"}],
    "best": {"step": 5, "benchmark": "b", "score": 1, "compared": 2, "throughStep": 9, "sinceRecord": 1},
}
THEIRS = {"theirs": {"metadata": {}, "spec": {"accessModes": ["ReadWriteOnce"]}}}


def follower(export="Final", **spec):
    return World(claims=THEIRS, model={"name": None, "fromRun": {"name": "warm", "export": export}}, **spec)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "SourceNotFound"),
        ({"status": SOURCE | {"phase": "Finishing"}}, "WaitingForSource"),
        ({"status": SOURCE | {"phase": "Failed"}}, "SourceFailed"),
        ({"status": SOURCE | {"best": None}}, "SourceHasNoExport"),
    ],
)
def test_run_waits_for_its_source_with_no_pod(source, reason):
    world = follower("Best", rewards=[{"name": "binary_code"}], preflight=ON)
    world.source = source
    assert (world.settle().reason, world.status.phase) == (reason, "Pending")
    assert {obj["kind"] for obj in world.objects} == {"NetworkPolicy", "PersistentVolumeClaim"}
    assert world.plan().wake_after_seconds


@pytest.mark.parametrize(("export", "step"), [("Final", 9), ("Best", 5)])
def test_every_reader_of_the_model_gets_the_export_even_once_its_run_is_gone(export, step):
    world = follower(export, workers={"gpus": 1}, benchmarks=[{"name": "aime24"}])
    world.source = {"status": SOURCE}
    world.step()
    world.source = None
    world.start()
    world.progress(1)
    trainer, benchmark = (pod_spec(job) for job in world.settle().of("Job"))
    for container in (*trainer["initContainers"], *trainer["containers"], *benchmark["containers"]):
        assert variables(container)["GRPO_MODEL_DIR"] == f"/grpo/source-0/warm-1/exports/{step}"
        assert {"name": "grpo-source-0", "mountPath": "/grpo/source-0", "readOnly": True} in container[
            "volumeMounts"
        ]
    assert "$(GRPO_MODEL_DIR)" in trainer["initContainers"][0]["command"]


def test_source_on_one_node_cannot_serve_several():
    world = follower(workers={"nodes": 2})
    world.source = {"status": SOURCE}
    assert (world.settle().reason, world.of("Job")) == ("ClaimNotShared", [])
