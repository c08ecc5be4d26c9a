from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.world import World
from grpo_operator.status import events

TWO = {"nodes": 2}
CODE = [{"name": "binary_code"}]


def test_run_goes_from_pending_to_succeeded():
    world = World(workers=TWO).settle()
    assert [kind for kind, _ in world.created] == [
        "NetworkPolicy",
        "PersistentVolumeClaim",
        "ConfigMap",
        "Service",
        "Job",
    ]
    assert (world.status.phase, world.reason, world.status.start_time) == ("Pending", "WaitingForPods", None)
    pods = world.start()
    world.progress(3, reward=0.5, eta_seconds=3700, exports=[2])
    assert world.settle().status.phase == "Running"
    assert world.status.display.to_json() == {"step": "3/10", "reward": "0.500", "eta": "1h1m"}
    world.finish(pods, exports=[2, 10])
    assert world.settle().status.phase == "Succeeded"
    assert [checkpoint.step for checkpoint in world.status.checkpoints] == [2, 10]
    assert world.status.display.eta is None


def test_finished_run_is_left_alone():
    world = World()
    world.finish(world.start())
    status = world.settle().status
    world.remove(world.of("Job")[0])
    planned = world.wait(10_000).plan()
    assert (planned.touches_children, planned.status, planned.wake_after_seconds) == (False, status, None)


def test_transition_time_moves_only_with_the_condition():
    world = World()
    world.start()
    first = world.status.condition("Running")
    world.edit(checkpoints={"keep": 9})
    later = world.wait(60).status.condition("Running")
    assert (later.last_transition_time, later.observed_generation) == (first.last_transition_time, 2)
    assert world.status.attempt.number == 1


@pytest.mark.parametrize(
    ("modes", "reason"), [(None, "ClaimNotFound"), (["ReadWriteOnce"], "ClaimNotShared")]
)
def test_unfit_claim_holds_the_run_until_it_is_mended(modes, reason):
    def claims(modes):
        return modes and {"mine": {"metadata": {}, "spec": {"accessModes": modes}}}

    world = World(claims=claims(modes), workers=TWO, storage={"existingClaim": "mine"}).settle()
    assert (world.reason, [kind for kind, _ in world.created]) == (reason, ["NetworkPolicy"])
    world.claims = claims(["ReadWriteMany"])
    assert world.settle().of("Job")


@pytest.mark.parametrize("kind", ["ConfigMap", "Service", "PersistentVolumeClaim", "NetworkPolicy"])
def test_deleted_child_comes_back_and_the_attempt_goes_on(kind):
    world = World()
    world.start()
    world.remove(lost := world.of(kind)[0])
    assert [obj["metadata"]["name"] for obj in world.settle().of(kind)] == [lost["metadata"]["name"]]
    assert (world.status.phase, world.status.attempt.number) == ("Running", 1)


def test_deleted_workload_is_a_new_attempt_at_no_cost():
    world = World(restarts={"limit": 0})
    world.start()
    world.remove(world.of("Job")[0])
    status = world.settle().status
    assert (status.phase, status.attempt.number, status.crashes) == ("Restarting", 2, 0)


def test_crashes_back_off_and_then_fail_the_run():
    world = World(restarts={"limit": 2, "backoffSeconds": 10})
    for backoff in (10, 20):
        world.fail(world.start()[0])
        assert not world.settle().wait(backoff - 1).of("Job")
        assert world.wait(1).of("Job")
    world.fail(world.start()[0])
    assert (world.settle().status.phase, world.status.crashes) == ("Failed", 3)


def test_cause_is_in_the_status_before_the_pods_go():
    world = World(workers=TWO)
    first, second = world.start()
    world.fail(second, "SidecarFailed", rank=1)
    world.now = world.now.replace(second=2)
    world.fail(first)
    assert world.step().delete == []
    assert world.status.last_interruption.to_json() | {"time": 0, "retryTime": 0} == {
        "attempt": 1,
        "reason": "SidecarFailed",
        "message": "Rank 1: it broke",
        "rank": 1,
        "time": 0,
        "retryTime": 0,
    }


def test_bad_data_fails_at_once_and_frees_the_other_pods():
    world = World(workers=TWO)
    world.fail(world.start()[1], "MissingColumn", is_retryable=False)
    assert (world.settle().status.phase, world.reason) == ("Failed", "MissingColumn")
    assert not world.of("Pod")


def test_out_of_memory_fails_at_once():
    world = World()
    world.end(world.start()[0], 137, reason="OOMKilled")
    assert (world.settle().status.phase, world.reason) == ("Failed", "OutOfMemory")


def with_dead_sidecar(metrics, state, restarts=1):
    world = World(rollout={"engine": "Sidecar"})
    (pod,) = world.start()
    world.progress(3, metrics=metrics)
    died = {"terminated": {"exitCode": 1, "message": "ValueError: no such dtype"}}
    sidecar = {"name": "vllm", "state": state, "lastState": died, "restartCount": restarts}
    pod["status"]["initContainerStatuses"] = [sidecar]
    return world.settle()


BACKING_OFF = {"waiting": {"reason": "CrashLoopBackOff"}}


@pytest.mark.parametrize(
    ("state", "restarts"), [({"running": {}}, 9), ({"terminated": {"exitCode": 1}}, 0), (BACKING_OFF, 1)]
)
def test_sidecar_that_restarts_ends_no_attempt_even_while_a_poll_fails(state, restarts):
    world = with_dead_sidecar({"loss": 0.1}, state, restarts)
    world.report = None
    assert (world.settle().status.phase, world.status.last_interruption) == ("Running", None)


@pytest.mark.parametrize(("metrics", "state"), [({}, {"running": {}}), ({"loss": 0.1}, BACKING_OFF)])
def test_sidecar_that_dies_before_any_step_or_keeps_dying_ends_the_attempt_with_its_error(metrics, state):
    last = with_dead_sidecar(metrics, state, restarts=3).status.last_interruption
    assert (last.reason, "no such dtype" in last.message) == ("SidecarFailed", True)


def test_preemption_costs_no_retry():
    world = World(restarts={"limit": 0})
    (pod,) = world.start()
    world.end(pod, 143)
    pod["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True", "reason": "Preempted"}]
    assert (world.settle().status.attempt.number, world.status.crashes) == (2, 0)


def test_pod_that_cannot_start_says_why_and_a_mended_spec_replaces_it():
    world = World(workers={"image": "typo"}).settle()
    world.start_pods()[0]["status"]["containerStatuses"][0]["state"] = {"waiting": {"reason": "ErrImagePull"}}
    assert world.settle().reason == "ImagePullFailed"
    world.edit(workers={"image": "right"})
    (job,) = world.settle().of("Job")
    assert job["spec"]["template"]["spec"]["containers"][0]["image"] == "right"


def test_report_of_another_attempt_is_ignored():
    world = World()
    world.start()
    world.report = world.progress(7).model_copy(update={"attempt": 2})
    assert world.settle().status.progress is None


def test_sandbox_comes_before_the_trainer_and_goes_with_the_end():
    world = World(rewards=CODE)
    assert world.step().tokens
    assert (world.settle().reason, world.of("Job")) == ("SandboxStarting", [])
    world.of("Deployment")[0]["status"] = {"readyReplicas": 1}
    world.finish(world.start())
    world.settle()
    assert not [
        obj for kind in ("Deployment", "Service", "NetworkPolicy") for obj in world.of(kind, "sandbox")
    ]


def test_existing_router_starts_no_sandbox():
    world = World(rewards=CODE, sandbox={"existingRouter": {"url": "http://r", "secretName": "s"}}).settle()
    assert (len(world.of("Job")), world.of("Deployment")) == (1, [])


def test_events_tell_each_change_once():
    world = World()
    pods, before = world.start(), world.status
    world.finish(pods)
    assert [event.reason for event in events(before, world.settle().status)] == ["Saved", "Complete"]
    assert events(world.status, world.status) == []


HAPPENINGS = ["pass", "pass", "pass", "lost status", "start", "crash", "delete job", "finish", "time"]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(HAPPENINGS), max_size=60))
def test_no_order_of_faults_doubles_a_workload_or_reopens_a_run(happenings):
    world, final = World(workers=TWO, restarts={"limit": 2, "backoffSeconds": 1}), None
    for happening in happenings:
        jobs = world.of("Job")
        live = [pod for pod in world.of("Pod") if pod["status"]["phase"] == "Running"]
        if happening in ("pass", "lost status"):
            world.step(writes_status=happening == "pass")
        elif happening == "start" and jobs and not world.of("Pod"):
            world.start_pods()
        elif happening == "crash" and live:
            world.fail(live[-1])
        elif happening == "delete job" and jobs:
            world.remove(jobs[0])
        elif happening == "finish" and len(live) == 2 and world.status and world.status.attempt:
            world.finish(live)
        elif happening == "time":
            world.wait(60)
        assert len(world.of("Job")) <= 1
        if final:
            assert world.status == final
        elif world.status and world.status.is_final:
            final = world.status
    assert world.settle().status.crashes <= 3
    assert Counter(kind for kind, _ in world.created)["PersistentVolumeClaim"] == 1
