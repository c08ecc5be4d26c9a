"""A suspended run that goes on with other nodes."""

import pytest

from controller.test_preflight import ON, PASSED, WARNING, answer
from controller.world import World
from grpo_api.preflight import Check

SHARED = {"accessMode": "ReadWriteMany"}
UNDIVIDED = Check(name="parallelism", level="Error", reason="InvalidSpec", message="Set it to 1 or 2.")


def on(nodes, **spec):
    return {"workers": {"nodes": nodes}, "training": {"perDeviceBatchSize": 8 // nodes}, **spec}


def suspended(nodes, **spec):
    """Its pods are still saving."""
    world = World(**on(nodes, **spec))
    pods = world.start()
    for pod in pods:
        del pod["owner"]
    world.edit(**on(nodes, **spec), suspend=True)
    return world.settle(), pods


@pytest.mark.parametrize(("before", "after", "storage"), [(2, 1, None), (2, 4, None), (1, 2, SHARED)])
def test_old_pods_finish_their_save_and_the_new_ones_get_the_same_claim(before, after, storage):
    world, pods = suspended(before, storage=storage)
    (claim,) = (each["metadata"]["name"] for each in world.of("PersistentVolumeClaim"))
    world.edit(**on(after, storage=storage))
    assert (world.settle().killed, world.of("Job")) == ([], [])
    for pod in pods:
        world.remove(pod)
    assert len(world.start()) == after
    volumes = world.of("Job")[0]["spec"]["template"]["spec"]["volumes"]
    assert {"name": "grpo-volume", "persistentVolumeClaim": {"claimName": claim}} in volumes
    assert (world.status.phase, world.status.attempt.nodes, world.status.restarts) == ("Running", after, 0)
    assert len(world.of("PersistentVolumeClaim")) == 1


def test_claim_for_one_node_keeps_two_from_starting_until_the_run_is_put_back():
    world, (pod,) = suspended(1)
    world.remove(pod)
    world.edit(**on(2), suspend=True)
    assert world.settle().status.condition("StorageReady").reason == "ClaimNotShared"
    world.edit(**on(2))
    assert (world.settle().reason, world.of("Job")) == ("ClaimNotShared", [])
    world.edit(**on(1))
    assert len(world.start()) == 1


def resized(**spec):
    """A run on two nodes that has passed its checks and trained, and is now to go on with four."""
    spec = {"preflight": ON} | spec
    world = World(**on(2, **spec))
    answer(world, PASSED)
    world.start()
    world.edit(**on(2, **spec), suspend=True)
    world.settle().edit(**on(4, **spec))
    return world.settle()


def test_new_layout_is_checked_before_any_gpu_is_asked_for():
    world = resized()
    assert (world.reason, world.of("Job", "trainer")) == ("Checking", [])
    assert "--layout" in str(answer(world, WARNING)["spec"])
    assert len(world.start()) == 4
    assert (world.status.condition("Checked").reason, world.of("Job", "preflight")) == (
        "PassedWithWarnings",
        [],
    )


def test_layout_that_cannot_work_holds_the_run_back_and_does_not_end_it():
    world = resized()
    answer(world, UNDIVIDED)
    assert (world.wait(3600).status.phase, world.reason, world.of("Job")) == ("Restarting", "InvalidSpec", [])
    assert world.status.condition("Running").message.startswith("Set it to 1 or 2. The run keeps")
    world.edit(**on(4, preflight=ON), suspend=True)
    assert world.settle().status.phase == "Suspended"
    world.edit(**on(2, preflight=ON))
    answer(world, PASSED)
    assert (len(world.start()), world.status.restarts) == (2, 0)


def test_check_that_keeps_failing_can_be_left_out():
    world = resized(restarts={"limit": 0})
    world.fail(world.start_pods(world.of("Job")[0])[0], "Outage")
    assert (world.settle().status.phase, world.reason) == ("Restarting", "Outage")
    assert "set spec.preflight.enabled to false" in world.status.condition("Running").message
    world.edit(**on(4))
    assert (len(world.start()), world.status.condition("Checked")) == (4, None)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_same_layout_is_not_checked_again(is_recorded):
    world = World(**on(2, preflight=ON))
    answer(world, PASSED)
    world.start()
    if not is_recorded:  # as earlier releases stored it
        earlier = world.status.preflight.model_copy(update={"layout_digest": None})
        world.run = world.run.model_copy(
            update={"status": world.status.model_copy(update={"preflight": earlier})}
        )
    world.edit(**on(2, preflight=ON), suspend=True)
    world.settle().edit(**on(2, preflight=ON, restarts={"limit": 9}))
    assert (len(world.start()), world.of("Job", "preflight")) == (2, [])
