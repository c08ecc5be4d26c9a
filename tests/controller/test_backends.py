"""What is the same under each back end, and what is particular to one."""

from dataclasses import replace

import pytest

from controller.every_pod import roles
from controller.world import World
from grpo_api.run import MAX_NAME_CHARS
from grpo_operator import parsing
from grpo_operator.backends import WORKLOADS
from grpo_operator.resources.workloads import attempt_objects
from grpo_operator.settings import Settings
from support.runs import make_run

ALL = tuple(WORKLOADS)
every_backend = pytest.mark.parametrize("backend", ALL)
GANG = "scheduling.volcano.sh/group-min-member"


def workload(backend, attempt=1, run=None, **spec):
    return attempt_objects(run or make_run(**spec), attempt, backend, Settings())[-1]


def seen(built, **fields):
    metadata = built["metadata"] | {"creationTimestamp": "2026-01-01T00:00:00Z"}
    return parsing.view(built | {"metadata": metadata} | fields)


@pytest.mark.parametrize(
    ("served", "of_chart", "asked", "kind"),
    [
        (ALL, None, None, "PyTorchJob"),
        (("JobSet", "Job"), None, None, "JobSet"),
        (("Job",), None, None, "Job"),
        (ALL, "JobSet", None, "JobSet"),
        (ALL, "JobSet", "Job", "Job"),
    ],
)
def test_run_chooses_and_then_the_chart_and_then_the_cluster(served, of_chart, asked, kind):
    world = World(backends=served, workers={"backend": asked})
    world.settings = replace(world.settings, backend=of_chart)
    assert world.settle().status.attempt.kind == kind


def test_backend_that_is_not_served_is_reported_with_those_that_are():
    world = World(backends=("JobSet", "Job"), workers={"backend": "PyTorchJob"}).settle()
    assert (world.reason, world.status.attempt) == ("BackendNotServed", None)
    assert "to JobSet or Job" in world.status.condition("Running").message


@pytest.mark.parametrize(("before", "after", "kind"), [(["Job"], ALL, "Job"), (ALL[1:], ["Job"], "Job")])
def test_next_attempt_keeps_the_backend_while_that_is_served(before, after, kind):
    world = World(backends=before)
    (pod,) = world.start()
    world.backends = after
    world.fail(pod)
    attempt = world.settle().wait(10).status.attempt
    assert (attempt.number, attempt.kind) == (2, kind)


def test_run_in_a_jobset_restarts_after_a_crash_and_succeeds():
    world = World(backends=("JobSet", "Job"), workers={"nodes": 2})
    world.fail(world.start()[1], rank=1)
    assert (world.settle().status.last_interruption.rank, world.of("JobSet")) == (1, [])
    world.finish(world.wait(10).start())
    assert (world.settle().status.phase, world.status.attempt.kind, world.of("Job")) == (
        "Succeeded",
        "JobSet",
        [],
    )


def test_jobsets_pods_find_rank_0_under_the_name_that_its_controller_gives():
    built = workload("JobSet", workers={"nodes": 2})
    name, (job,) = built["metadata"]["name"], built["spec"]["replicatedJobs"]
    env = {
        each["name"]: each.get("value")
        for each in job["template"]["spec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert env["PET_MASTER_ADDR"] == f"{name}-{job['name']}-0-0.{name}"
    assert "failurePolicy" not in built["spec"]


@pytest.mark.parametrize("name", ["a" * MAX_NAME_CHARS, "a" * 33 + "-" + "b" * 6])
def test_longest_pod_name_of_a_jobset_passes_its_webhook(name):
    run = make_run(workers={"nodes": 512})
    run = run.model_copy(update={"metadata": run.metadata.model_copy(update={"name": name})})
    built = workload("JobSet", 9999, run)
    pod = f"{built['metadata']['name']}-{built['spec']['replicatedJobs'][0]['name']}-0-511-abcde"
    assert (len(pod) <= 63, "--" in pod) == (True, False)


@pytest.mark.parametrize(
    ("backend", "success"), [("Job", "Complete"), ("JobSet", "Completed"), ("PyTorchJob", "Succeeded")]
)
def test_each_controllers_word_for_the_end(backend, success):
    def is_over(type_, status="True"):
        return bool(
            seen(workload(backend), status={"conditions": [{"type": type_, "status": status}]}).outcome
        )

    assert [is_over(success), is_over("Failed"), is_over("Failed", "False"), is_over("Suspended")] == [
        1,
        1,
        0,
        0,
    ]


@every_backend
def test_it_needs_what_it_builds(backend):
    _, *others, _ = attempt_objects(make_run(), 1, backend, Settings())
    assert tuple(obj["kind"] for obj in others) == WORKLOADS[backend].needs


@pytest.mark.parametrize("backend", ["Job", "JobSet"])
def test_pod_that_is_deleted_while_the_others_start_ends_the_attempt_at_no_cost(backend):
    world = World(backends=[backend], workers={"nodes": 2}).settle()
    (job,) = world.of(backend)
    world.remove(world.start_pods()[1])
    assert world.settle().reason == "WaitingForPods"
    if backend == "JobSet":
        own = job["spec"]["replicatedJobs"][0]["template"]
        metadata = own["metadata"] | {"name": "its-job", "creationTimestamp": world.now.isoformat()}
        world.objects.append(job := own | {"kind": "Job", "metadata": metadata, "owner": job})
    job["status"] = {"failed": 1}
    status = world.settle().status
    assert (status.last_interruption.reason, status.attempt.number, status.crashes) == ("PodDeleted", 2, 0)


def test_workload_that_was_deleted_before_it_was_seen_does_not_lend_its_number():
    world = World()
    world.step(writes_status=False)
    (pod,) = world.start_pods()
    world.objects.remove(pod.pop("owner"))
    assert world.settle().status.attempt.number == 2


def test_suspended_run_needs_no_pass_by_the_clock():
    assert World(suspend=True).settle().plan().wake_after_seconds is None


@every_backend
@pytest.mark.parametrize("queue", [None, "team"])
def test_workload_in_a_queue_starts_suspended(backend, queue):
    job = seen(workload(backend, scheduling={"queueName": queue}))
    assert (job.is_suspended, job.labels.get("kueue.x-k8s.io/queue-name")) == (bool(queue), queue)


@every_backend
@pytest.mark.parametrize("mode", ["Required", "Preferred"])
def test_every_training_pod_asks_kueue_for_the_topology(backend, mode):
    scheduling = {"queueName": "team", "topology": {"level": "example.com/rack", "mode": mode}}
    found = [
        {key: value for key, value in role["template"]["metadata"]["annotations"].items() if "kueue" in key}
        for role in roles(workload(backend, scheduling=scheduling, workers={"nodes": 3})).values()
    ]
    asked = {f"kueue.x-k8s.io/podset-{mode.lower()}-topology": "example.com/rack"}
    grouped = asked | {"kueue.x-k8s.io/podset-group-name": "trainers"}
    assert found == ([grouped] * 2 if backend == "PyTorchJob" else [asked])


def test_volcano_finds_the_gangs_size_on_the_job_that_owns_a_jobsets_pods():
    built = workload("JobSet", scheduling={"schedulerName": "volcano", "gang": True}, workers={"nodes": 4})
    job = built["spec"]["replicatedJobs"][0]["template"]
    assert job["metadata"]["annotations"] == {GANG: "4"}
    assert job["spec"]["template"]["spec"]["schedulerName"] == "volcano"
