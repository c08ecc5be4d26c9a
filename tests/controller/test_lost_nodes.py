"""A node that the node controller has marked as not ready."""

import pytest

from controller.world import World


def out_of_touch(pod, **ready):
    pod["spec"] = {"nodeName": "gpu-7"}
    pod["status"]["conditions"] = [
        {"type": "Ready", "status": "False", **ready},
        {"type": "ContainersReady", "status": "True"},
    ]


@pytest.fixture
def world():
    world = World(workers={"nodes": 2, "gpus": 8}, restarts={"limit": 0})
    world.pods = world.start()
    world.progress(3)
    return world.settle()


def assert_restarted_at_no_cost(world, rank):
    last = world.status.last_interruption
    assert (last.reason, last.rank, "gpu-7" in last.message) == ("NodeLost", rank, True)
    assert (world.status.attempt.number, world.status.crashes) == (2, 0)


def test_node_whose_ranks_are_silent_ends_the_attempt_with_no_wait_for_a_save(world):
    out_of_touch(world.pods[1])
    world.report = world.report.model_copy(update={"silent_ranks": list(range(8, 16))})
    assert_restarted_at_no_cost(world.settle(), 8)


def test_so_does_that_of_rank_0_once_it_has_not_answered_for_a_while(world):
    out_of_touch(world.pods[0])
    world.report = None
    assert world.settle().wait(29).status.last_interruption is None
    assert_restarted_at_no_cost(world.wait(1), 0)


def test_peers_that_fail_for_it_are_no_crash(world):
    out_of_touch(world.pods[1])
    world.fail(world.pods[0], "PeerLost")
    assert_restarted_at_no_cost(world.settle().wait(46), 8)


def test_node_that_has_lost_only_the_api_server_trains_on(world):
    for pod in world.pods:
        out_of_touch(pod)
    world.progress(3, idle=600)
    assert world.wait(600).status.last_interruption is None


def test_pod_that_its_own_kubelet_calls_unready_is_no_lost_node(world):
    out_of_touch(world.pods[0], reason="ReadinessGatesNotReady")
    world.report = None
    assert world.settle().wait(60).status.last_interruption is None
