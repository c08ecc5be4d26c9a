"""What Kueue and the Job controller do to a run's Jobs, played on values."""

import pytest

from controller.busy_world import HUB, MATH, Busy
from controller.world import World
from grpo_operator.metrics import samples
from grpo_operator.resources.workloads import attempt_objects
from grpo_operator.settings import Settings
from grpo_operator.status import events
from support.runs import make_run

QUEUE = {"queueName": "team"}
PRIORITY = "kueue.x-k8s.io/priority-class"


def admit_unscheduled(world, job, reason="Unschedulable"):
    pods = world.start_pods(job)
    for pod in pods:
        pod["status"] = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]}
    return pods


def send_back(world, job, pods):
    job["spec"]["suspend"] = True
    for pod in pods:
        pod["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.settle()
    for pod in pods:
        world.remove(pod)
    return world.settle()


@pytest.mark.parametrize("backend", ["Job", "JobSet", "PyTorchJob"])
def test_priority_class_is_on_the_workload_where_kueue_reads_it(backend):
    run = make_run(scheduling=QUEUE, workers={"labels": {PRIORITY: "high", "team": "rl"}})
    labels = attempt_objects(run, 1, backend, Settings())[-1]["metadata"]["labels"]
    assert (labels[PRIORITY], "team" in labels) == ("high", False)


def test_side_jobs_take_the_workers_priority_class_or_their_own():
    world = Busy(
        hub=HUB,
        benchmarks=MATH,
        workers={"labels": {PRIORITY: "high"}},
        evaluation={"labels": {PRIORITY: "low"}},
    )
    found = {t.lane: job["metadata"]["labels"][PRIORITY] for t, job in world.save(1).settle().jobs().items()}
    assert found == {"publish": "high", "benchmark": "low"}


def test_workload_that_is_sent_back_before_it_is_up_keeps_its_record_in_the_queue():
    world = World(scheduling=QUEUE, workers={"nodes": 2}).settle()
    (job,) = world.of("Job")
    status = send_back(world, job, admit_unscheduled(world, job)).status
    assert (world.of("Job"), world.reason, status.restarts) == ([job], "Queued", 0)
    world.start()
    assert (world.status.phase, world.status.attempt.number) == ("Running", 1)


def test_so_does_a_job_beside_training():
    world = World(scheduling=QUEUE, preflight={"enabled": True}).settle()
    (job,) = world.of("Job")
    assert (send_back(world, job, admit_unscheduled(world, job)).of("Job"), world.reason) == ([job], "Queued")


def test_benchmark_that_has_just_been_admitted_is_not_late_by_its_time_in_the_queue():
    world = Busy(benchmarks=MATH, scheduling=QUEUE)
    (job,) = world.save(1).complete().settle().jobs().values()
    job["status"] = {"conditions": [{"type": "Suspended", "status": "True"}]}
    world.wait(10**6)
    job["spec"]["suspend"] = False  # the Job controller has yet to set its start time
    assert world.settle().status.failed_benchmarks == 0


def test_upload_that_waits_in_a_queue_says_so_and_reaches_the_alert():
    world = Busy(hub=HUB, scheduling=QUEUE).save(1).settle()
    published = world.status.condition("Published")
    assert (published.reason, "admission to team" in published.message) == ("Queued", True)
    assert ("upload_failing", None, True) in samples(world.status, world.now)


@pytest.mark.parametrize(("label", "told"), [(None, "spec.scheduling.queueName"), ("default", "to default")])
@pytest.mark.parametrize("is_checked", [False, True])
def test_job_that_kueues_webhook_suspends_names_its_queue_or_the_fix(label, told, is_checked):
    world = World(preflight={"enabled": is_checked}).settle()
    (job,) = world.of("Job")
    job["spec"]["suspend"] = True
    job["metadata"]["labels"] = job["metadata"]["labels"] | {"kueue.x-k8s.io/queue-name": label}
    assert told in world.settle().status.condition("Running").message


def test_pod_behind_a_scheduling_gate_is_queued_and_no_cause_for_a_warning():
    world = World(scheduling=QUEUE).settle()
    before = world.status
    admit_unscheduled(world, world.of("Job")[0], "SchedulingGated")
    assert (world.settle().reason, events(before, world.status)) == ("Queued", [])
