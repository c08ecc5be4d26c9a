"""The volumes that carry weights to vLLM are sized from what preflight has measured."""

import pytest
from kubernetes.utils.quantity import parse_quantity

from controller.world import World
from grpo_api.reports import Result

GIB = 2**30
MODEL = 140 * GIB
POOL = {"engine": "Pool", "pool": {"replicas": 1}}


def pods(model_bytes, **rollout):
    """The trainer's pod, and then any server's. With no `model_bytes`, preflight is off."""
    world = World(workers={"gpus": 1}, rollout=rollout, preflight={"enabled": bool(model_bytes)}).settle()
    if model_bytes:
        (pod,) = world.start_pods(world.of("Job", "preflight")[0])
        world.end(pod, 0, Result(checks=[], model_bytes=model_bytes).encode().decode())
    world.start()
    return [obj["spec"]["template"]["spec"] for obj in (*world.of("Job"), *world.of("Deployment"))]


def volume(pod):
    return next(each["emptyDir"] for each in pod["volumes"] if each["name"] == "grpo-weights")


def requested(pod, resource):
    return parse_quantity(pod["containers"][0]["resources"]["requests"].get(resource, 0))


@pytest.mark.parametrize(("medium", "resource"), [("Memory", "memory"), ("Disk", "ephemeral-storage")])
def test_sidecars_volume_and_request_hold_the_model(medium, resource):
    (pod,) = pods(MODEL, sidecar={"weightsMedium": medium})
    assert MODEL < int(volume(pod)["sizeLimit"]) <= requested(pod, resource) < 1.2 * MODEL


def test_explicit_size_wins():
    (pod,) = pods(MODEL, sidecar={"weightsSize": "200Gi"})
    assert (volume(pod)["sizeLimit"], requested(pod, "memory")) == (str(200 * GIB), 204 * GIB)


def test_unmeasured_weights_have_no_limit_and_the_usual_request():
    (pod,) = pods(None)
    assert (volume(pod), requested(pod, "memory")) == ({"medium": "Memory"}, 36 * GIB)


def test_both_ends_of_a_pool_request_disk_for_the_model():
    server, trainer = sorted(requested(pod, "ephemeral-storage") for pod in pods(MODEL, **POOL))
    assert MODEL < server < 1.2 * MODEL < 1.5 * MODEL < trainer < 1.8 * MODEL  # it keeps patches too
    assert [(volume(pod), requested(pod, "ephemeral-storage")) for pod in pods(None, **POOL)] == [({}, 0)] * 2
