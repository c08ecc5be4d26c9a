"""A suspended run that goes on with other nodes."""

import pytest

from controller.world import World

SHARED = {"accessMode": "ReadWriteMany"}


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
