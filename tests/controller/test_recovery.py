from datetime import timedelta

import pytest

from controller.world import World
from grpo_operator.plan import first_objects, plan
from grpo_operator.resources.workloads import attempt_objects
from grpo_operator.settings import Settings
from support.runs import make_run

TWO = {"nodes": 2}
STALLS = {"afterSeconds": 100, "loadingSeconds": 1000}


def linger(pods):
    """Real pods outlast their Job by their grace period."""
    for pod in pods:
        del pod["owner"]


def test_rank_that_died_is_blamed_and_not_the_peer_that_noticed_first():
    world = World(workers=TWO)
    first, second = world.start()
    world.fail(first, "PeerLost")
    assert world.settle().wait(2).status.last_interruption is None
    world.end(second, 1, "Signal 9 (SIGKILL) received by PID 7")
    last = world.settle().status.last_interruption
    assert (last.reason, last.rank, last.message.endswith("by PID 7")) == ("Crashed", 1, True)


@pytest.mark.parametrize("peer_notices", [True, False])
def test_pod_that_vanishes_costs_no_retry(peer_notices):
    world = World(workers=TWO, restarts={"limit": 0})
    first, second = world.start()
    world.remove(second)
    if peer_notices:
        world.fail(first, "PeerLost")
    status = world.settle().status
    assert (status.last_interruption.reason, status.attempt.number, status.restarts) == ("PodDeleted", 2, 1)


def test_after_a_crash_the_other_pods_are_killed_and_not_waited_for():
    world = World(workers=TWO, restarts={"backoffSeconds": 0})
    linger(pods := world.start())
    world.fail(pods[0])
    assert (world.settle().status.attempt.number, world.killed) == (2, [(pods[1]["metadata"]["name"], 1)])


def test_suspended_run_gets_time_to_save_frees_everything_and_resumes():
    code = [{"name": "binary_code"}]
    world = World(workers=TWO, rewards=code).settle()
    world.of("Deployment")[0]["status"] = {"readyReplicas": 1}
    linger(pods := world.start())
    world.edit(workers=TWO, rewards=code, suspend=True)
    assert (world.settle().status.phase, world.of("Job"), world.killed) == ("Suspended", [], [])
    assert world.of("Deployment")
    for pod in pods:
        world.remove(pod)
    assert [obj["kind"] for obj in world.settle().objects] == ["NetworkPolicy", "PersistentVolumeClaim"]
    world.edit(workers=TWO, rewards=code)
    world.settle().of("Deployment")[0]["status"] = {"readyReplicas": 1}
    world.start()
    assert (world.status.phase, world.status.attempt.number, world.status.restarts) == ("Running", 2, 0)


def test_run_that_is_created_suspended_starts_nothing():
    assert (World(suspend=True).settle().status.phase, World(suspend=True).settle().of("Job")) == (
        "Suspended",
        [],
    )


def test_pod_that_hangs_in_terminating_is_removed_after_its_grace_period():
    world = World()
    linger(pods := world.start())
    deadline = (world.now + timedelta(seconds=300)).isoformat()
    pods[0]["metadata"] |= {"deletionTimestamp": deadline, "deletionGracePeriodSeconds": 300}
    assert not world.settle().wait(329).of("Job")
    assert (world.wait(1).status.attempt.number, world.killed) == (2, [(pods[0]["metadata"]["name"], 0)])


def test_deadline_counts_only_time_that_trainers_ran():
    world = World(activeDeadlineSeconds=100, restarts={"backoffSeconds": 1000}).settle().wait(5000)
    (pod,) = world.start()
    world.wait(60).fail(pod)
    world.settle().wait(1000).start()
    assert world.wait(39).status.phase == "Running"
    assert (world.wait(1).status.phase, world.reason, world.of("Job")) == ("Failed", "DeadlineExceeded", [])


def test_finished_run_is_deleted_after_its_time_to_live():
    world = World(ttlSecondsAfterFinished=60)
    world.finish(world.start())
    planned = world.settle().plan()
    assert (planned.delete, planned.wake_after_seconds) == ([], 60)
    world.now += timedelta(seconds=60)
    assert [(obj.kind, obj.uid) for obj in world.plan().delete] == [("GRPORun", world.run.metadata.uid)]


def test_time_in_a_queue_is_no_stall_and_being_sent_back_costs_no_retry():
    world = World(scheduling={"queueName": "team"}, stalls=STALLS, restarts={"limit": 0}).settle().wait(10**6)
    assert (world.reason, world.status.condition("Stalled"), len(world.created)) == ("Queued", None, 5)
    world.start()
    world.of("Job")[0]["spec"]["suspend"] = True
    status = world.settle().status
    assert (status.last_interruption.reason, status.attempt.number, world.reason) == (
        "Preempted",
        2,
        "Queued",
    )


def test_queue_and_gang_reach_both_workloads():
    run = make_run(
        workers={"nodes": 3}, scheduling={"queueName": "team", "gang": True, "schedulerName": "volcano"}
    )
    job, torch = (attempt_objects(run, 1, backend, Settings())[-1] for backend in ("Job", "PyTorchJob"))
    assert {each["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for each in (job, torch)} == {"team"}
    assert job["metadata"]["annotations"]["scheduling.volcano.sh/group-min-member"] == "3"
    assert (job["spec"]["suspend"], torch["spec"]["runPolicy"]["suspend"]) == (True, True)
    assert torch["spec"]["runPolicy"]["schedulingPolicy"] == {"minAvailable": 3}
    owners = [job["spec"], *torch["spec"]["pytorchReplicaSpecs"].values()]
    assert [owner["template"]["spec"]["schedulerName"] for owner in owners] == ["volcano"] * 3


@pytest.mark.parametrize(
    ("storage", "path"), [({}, "/grpo/source-0/old-1"), ({"existingClaim": "old"}, "/grpo/volume/old-1")]
)
def test_claim_to_resume_from_is_mounted_once(storage, path):
    run = make_run(resumeFrom={"claimName": "old", "folder": "old-1"}, storage=storage)
    pod = first_objects(run, "Job", Settings())[-1]["spec"]["template"]["spec"]
    assert {"name": "GRPO_RESUME_DIR", "value": path} in pod["containers"][0]["env"]
    assert [v.get("persistentVolumeClaim", {}).get("claimName") for v in pod["volumes"]].count("old") == 1


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        ({"idle": 100}, "Working"),
        ({"idle": 101}, "Stalled"),
        ({"idle": 999, "activity": "loading"}, "Working"),
        ({"idle": 1001, "activity": "loading"}, "Stalled"),
        ({"idle": 9999, "waiting": "the router is down"}, "WaitingForGrader"),
        ({"idle": 9999, "waiting": "no server is ready", "waiting_for": "Samplers"}, "WaitingForSamplers"),
    ],
)
def test_only_time_without_work_makes_a_stall(report, reason):
    world = World(stalls=STALLS)
    world.start()
    world.progress(1, **report)
    status = world.wait(10**5).status
    assert (status.condition("Stalled").reason, status.crashes) == (reason, reason == "Stalled")


def test_stall_stands_until_the_next_attempt_works():
    world = World(stalls=STALLS, restarts={"backoffSeconds": 0})
    world.start()
    world.progress(1, idle=101)
    world.start()
    world.progress(1, activity="loading")
    assert (world.settle().status.attempt.number, world.status.condition("Stalled").status) == (2, "True")
    world.progress(1)
    assert world.settle().status.condition("Stalled").status == "False"


def test_stall_can_be_only_reported():
    world = World(stalls=STALLS | {"action": "Report"})
    world.start()
    world.progress(1, idle=101)
    assert (world.settle().status.phase, world.status.condition("Stalled").status) == ("Running", "True")


def test_frozen_rank_0_is_a_stall_but_one_lost_poll_after_the_operator_was_away_is_not():
    world = World(stalls=STALLS)
    world.start()
    world.progress(1)
    world.settle().report = None
    assert world.wait(10**5).wait(100).status.last_interruption is None
    assert world.wait(1).status.last_interruption.message.startswith("Rank 0 has not answered")


def test_run_that_the_operator_could_never_reach_is_left_running():
    world = World(stalls=STALLS)
    world.start()
    stalled = world.wait(10**5).status.condition("Stalled")
    assert (world.status.phase, stalled.status, stalled.reason) == (
        "Running",
        "Unknown",
        "ProgressUnreachable",
    )


def test_pod_that_outstays_a_crash_is_forced_out_while_the_next_attempt_waits_for_it():
    world = World(workers={"nodes": 2}, restarts={"backoffSeconds": 0})
    crashed, stuck = world.start()
    world.fail(crashed)
    stuck["owner"] = None
    world.settle()
    stuck["metadata"]["deletionTimestamp"] = world.now.isoformat()
    assert (world.wait(29).status.attempt.number, world.killed) == (2, [(stuck["metadata"]["name"], 1)])
    assert world.wait(2).killed[1:] == [(stuck["metadata"]["name"], 0)]


@pytest.mark.parametrize(("fleet", "seconds"), [(1, 30), (150, 30), (1000, 200), (5000, 240)])
def test_heartbeat_alone_is_written_less_often_in_a_fleet_and_goes_along_with_a_step(fleet, seconds):
    world = World()
    world.start()
    world.progress(1)
    before = world.settle().status

    def after(passed):
        now = world.now + timedelta(seconds=passed)
        return plan(world.run, world.observed(polled_runs=fleet), world.settings, now=now).status

    assert after(seconds - 1).attempt == before.attempt
    assert after(seconds).attempt.heartbeat_time == world.now + timedelta(seconds=seconds)
    world.progress(2)
    assert after(5).attempt.heartbeat_time == world.now + timedelta(seconds=5)
