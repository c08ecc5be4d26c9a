"""GPU hours, as the planner counts them from the times of pods."""

from datetime import timedelta

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from controller.busy_world import MATH, Busy
from controller.world import World
from grpo_operator import naming
from grpo_operator.gpu_usage import released
from grpo_operator.metrics import samples

HOUR = 3600
# Each of its two pods has 2 GPUs for the trainer and 1 for the sidecar.
SIX_GPUS = {"workers": {"nodes": 2, "gpus": 2}, "restarts": {"backoffSeconds": 0}}


def placed(world, pods):
    for pod in pods:
        pod["spec"] = pod["owner"]["spec"]["template"]["spec"]
        pod["status"]["startTime"] = world.now.isoformat()
    return pods


def started(**spec):
    world = World(**SIX_GPUS | spec)
    pods = placed(world, world.settle().start_pods())
    world.settle().progress(1)
    return world.settle(), pods


def add_server(world, resource="nvidia.com/gpu"):
    pod = {
        "kind": "Pod",
        "metadata": {"name": "server", "labels": naming.labels(world.run, "pool")},
        "spec": {"containers": [{"resources": {"limits": {resource: "2", "rdma/hca": "1", "cpu": "500m"}}}]},
        "status": {"phase": "Running", "startTime": world.now.isoformat()},
    }
    world.objects.append(pod)
    return pod


def hours(world):
    return pytest.approx(world.status.gpu_usage.hours_at(world.now), abs=1e-3)


def test_hours_add_up_over_attempts_and_leave_out_the_time_between_them():
    world, pods = started()
    for pod in pods:
        world.now += timedelta(seconds=HOUR)
        world.fail(pod)
    world.settle().wait(10 * HOUR)
    assert (hours(world), world.status.gpu_usage.gpus) == (3 * 1 + 3 * 2, 0)
    pods = placed(world, world.start_pods())
    world.settle().progress(2)
    world.wait(HOUR).finish(pods)
    assert (world.settle().status.phase, hours(world.wait(HOUR))) == ("Succeeded", 9 + 6)


def test_pod_counts_while_it_pulls_its_image_and_needs_no_write_for_that():
    world = World(**SIX_GPUS)
    for pod in placed(world, world.settle().start_pods()):
        pod["status"] |= {"phase": "Pending", "containerStatuses": []}
    before = world.settle().status
    assert world.wait(HOUR).status == before
    assert {("gpu_hours", None, 6), ("gpus", None, 6)} <= set(samples(world.status, world.now))


def test_queued_run_and_run_without_gpus_have_no_usage():
    queued = World(**SIX_GPUS, scheduling={"queueName": "team"}).settle()
    on_cpus, _ = started(workers={"gpus": 0})
    assert [world.wait(HOUR).status.gpu_usage for world in (queued, on_cpus)] == [None, None]


def test_counting_adds_no_write_to_a_run_that_trains():
    def writes(world):
        statuses = [world.wait(5).status for _ in range(60)]
        return len({status.model_dump_json() for status in statuses})

    assert writes(started()[0]) == writes(started(workers={"gpus": 0})[0]) < 15


def test_settled_run_stops_counting_and_is_not_written_again_as_its_pods_go():
    world, pods = started()
    server = add_server(world)
    world.wait(HOUR).finish(pods)
    settled = world.settle().status
    world.remove(server)
    assert (world.wait(HOUR).status, hours(world)) == (settled, 8)


def test_pool_counts_under_its_own_resource_name_as_it_is_resized():
    rollout = {"engine": "Pool", "pool": {"replicas": 1, "gpus": 2, "gpuResourceName": "amd.com/gpu"}}
    world, _ = started(rollout=rollout)
    first = add_server(world, "amd.com/gpu")
    add_server(world.wait(HOUR), "amd.com/gpu")
    world.wait(HOUR).remove(first)
    world.wait(10).wait(HOUR - 10)
    assert hours(world) == 3 * 4 + 2 * 2 + 2 * 2 + 2 * 10 / HOUR


def test_operator_that_was_away_guesses_little_for_a_pod_that_has_gone():
    world, _ = started()
    server = add_server(world)
    world.settle().remove(server)
    assert hours(world.wait(10 * HOUR)) == 60 + 2 * 5 / 60


def test_benchmark_counts_up_to_its_deletion_though_nothing_else_is_written():
    world = Busy(benchmarks=MATH, evaluation={"gpus": 1}).save(10).complete()
    (pod,) = placed(world, world.start_pods(next(iter(world.settle().jobs("bench").values()))))
    world.settle().wait(2 * HOUR)
    pod["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.settle().remove(pod)
    assert (hours(world.settle()), world.status.gpu_usage.gpus) == (2, 0)


def test_local_run_that_was_stopped_counts_to_then_and_one_that_was_killed_to_its_last_count():
    world, _ = started()
    usage, later = world.wait(HOUR).status.gpu_usage, world.now + timedelta(hours=1)
    assert [(u.hours, u.gpus) for u in (released(usage, later), released(usage, None))] == [(12, 0), (6, 0)]


@settings(derandomize=True, max_examples=40, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.tuples(st.integers(0, HOUR), st.booleans(), st.sampled_from(["pass", "dies", "away"]))))
def test_hours_do_not_depend_on_when_the_operator_looks_or_dies(events):
    world, _ = started()
    servers, expected = [], 0
    for seconds, grows, operator in events:
        world.now += timedelta(seconds=seconds)
        expected += (6 + 2 * len(servers)) * seconds / HOUR
        if grows or not servers:
            servers.append(add_server(world))
        else:
            ended = {"name": "vllm", "state": {"terminated": {"finishedAt": world.now.isoformat()}}}
            servers.pop(0)["status"] |= {"phase": "Failed", "containerStatuses": [ended]}
        if operator != "away":
            world.step(writes_status=operator == "pass")
    assert hours(world.wait(HOUR)) == expected + 6 + 2 * len(servers)
