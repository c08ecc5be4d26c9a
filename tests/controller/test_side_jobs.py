import json
from random import Random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from controller.busy_world import HUB, MATH, Busy
from grpo_api.findings import Finding
from grpo_api.series import pack, steps_after
from grpo_api.status import MAX_EXPORTS, Status
from grpo_operator.causes import Cause
from grpo_operator.plan import plan
from grpo_operator.settings import Settings


def test_each_export_is_published_and_scored_and_the_best_is_kept_and_tagged():
    world = Busy({0: 0.2, 10: 0.3, 20: 0.7, 30: 0.7, 40: 0.4}.get, hub=HUB, benchmarks=MATH)
    status = world.save(10, 20, 30, 40).complete().drain().status
    assert status.phase == "Succeeded"
    assert [(c.step, c.revision, c.benchmarks[0].score, bool(c.path)) for c in status.checkpoints] == [
        (0, None, 0.2, False),
        (10, "v1-step-000000010", 0.3, False),
        (20, "v1-step-000000020", 0.7, True),
        (30, "v1-step-000000030", 0.7, False),
        (40, "v1-step-000000040", 0.4, True),
    ]
    assert world.on_volume == {20, 40}
    assert all(entry.card_has_scores for entry in status.checkpoints[1:])
    assert (status.display.best, status.release.step, status.release.revision) == (
        "20 (+0.500 better)",
        40,
        "v1",
    )
    assert world.orders[-1].best_commit == status.checkpoint(20).commit
    assert not world.of("Job", "job") + world.of("ConfigMap", "job")


@pytest.mark.parametrize(("best", "published"), [(20, [20, 40]), (40, [40])])
def test_only_the_best_and_the_last_are_published_once_they_are_certain(best, published):
    def score(step):
        return 0.9 if step == best else 0.2 + 0.3 * (step == 10)

    world = Busy(score, hub=HUB | {"publish": "BestAndLast"}, benchmarks=MATH)
    world.save(10).drain()
    assert (world.status.best.step, world.orders) == (10, [])
    world.save(20, 30, 40).complete().drain("push")
    assert [order.step for order in world.orders] == [40]  # it does not wait for the scores
    status = world.drain().status
    assert (status.phase, status.release.step) == ("Succeeded", 40)
    assert [entry.step for entry in status.checkpoints if entry.commit and entry.card_has_scores] == published
    assert sorted({order.step for order in world.orders}) == sorted(world.on_volume) == published
    assert world.orders[-1].best_commit == status.checkpoint(best).commit


@pytest.mark.parametrize("count", [3, MAX_EXPORTS + 6])
def test_with_no_benchmark_only_the_last_is_published_and_the_rest_are_pruned(count):
    world = Busy(hub=HUB | {"publish": "BestAndLast"}).save(1, 2).drain()
    assert (world.on_volume, world.orders) == ({2}, [])
    assert world.save(*range(3, count + 1)).complete().drain().status.phase == "Succeeded"
    assert [order.revision for order in world.orders] == [f"v1-step-{count:09d}", "v1"]


def test_failed_run_publishes_its_best_and_its_last():
    scores = {0: 0.2, 10: 0.3, 20: 0.7, 30: 0.4}
    world = Busy(scores.get, hub=HUB | {"publish": "BestAndLast"}, benchmarks=MATH).save(10, 20, 30).drain()
    world.fail(world.trainers[0], "OutOfMemory", is_retryable=False)
    status = world.drain().wait(60).drain().status
    assert (status.phase, status.is_settled) == ("Failed", True)
    assert [entry.step for entry in status.checkpoints if entry.commit] == [20, 30]


def test_gain_that_only_the_pick_of_many_makes_large_earns_no_tag():
    def best_of(count):
        world = Busy(lambda step: 0.61 if step == 1 else 0.5, hub=HUB, benchmarks=MATH)
        world.save(*range(1, count + 1)).complete().drain()
        return world.status.best.is_beyond_noise, world.orders[-1].best_commit is not None

    assert (best_of(1), best_of(10)) == ((True, True), (False, False))


def test_run_is_not_succeeded_until_its_jobs_have_ended_but_its_gpus_are_free():
    world = Busy(benchmarks=MATH, workers={"nodes": 2}).save(5).complete()
    world.trainers[1]["status"]["phase"] = "Running"
    assert (world.settle().wait(30).status.phase, world.of("Pod", "trainer")) == ("Finishing", [])
    assert world.drain().status.phase == "Succeeded"


def test_benchmarks_keep_to_their_cap_and_wait_for_step_0():
    world = (
        Busy(benchmarks=[*MATH, {"name": "aime24"}], evaluation={"maxConcurrent": 3}).save(1, 2, 3).settle()
    )
    assert [task.step for task in world.jobs()] == [0, 0]
    for task, job in world.jobs().items():
        world.work(task, job)
    assert sorted(task.step for task in world.settle().jobs()) == [1, 1, 2]


def test_outage_of_the_hub_backs_off_shows_and_loses_nothing():
    world = Busy(hub=HUB)
    world.is_hub_down = True
    world.save(1, 2, 3).drain()
    assert not world.wait(9).jobs()
    assert world.wait(1).jobs()
    world.complete().drain()
    assert (world.status.condition("Published").reason, world.on_volume) == ("HubUnavailable", {1, 2, 3})
    world.is_hub_down = False
    assert world.wait(20).drain().status.phase == "Succeeded"
    assert ([order.step for order in world.orders], world.on_volume) == ([1, 2, 3, 3], {3})


def test_upload_that_never_works_fails_the_run_in_the_end_and_keeps_its_exports():
    world = Busy(hub=HUB | {"retrySeconds": 3600})
    world.is_hub_down = True
    world.save(1, 2).complete().drain()
    for _ in range(20):
        world.wait(600).drain()
    assert (world.status.phase, world.reason, world.on_volume) == ("Failed", "UploadFailed", {1, 2})


def test_missing_token_shows_and_a_mended_spec_replaces_the_job():
    world = Busy(hub=HUB).save(1).settle()
    waiting = {"reason": "CreateContainerConfigError", "message": 'secret "hf" not found'}
    world.start_pods(*world.jobs().values())[0]["status"]["containerStatuses"][0]["state"] = {
        "waiting": waiting
    }
    assert 'secret "hf" not found' in world.settle().status.condition("Published").message
    world.edit(hub=HUB | {"secretName": "right"})
    assert '"right"' in json.dumps(world.pod_of("push"))


@pytest.mark.parametrize(("is_retryable", "tries"), [(False, 1), (True, 3)])
def test_failed_benchmark_fails_nothing_else_and_keeps_its_export(is_retryable, tries):
    world = Busy(benchmarks=MATH, restarts={"limit": 2}).save(1, 2)
    started = 0
    while jobs := world.wait(20).wait(20).jobs("bench"):
        world.fail(world.start_pods(*jobs.values())[0], is_retryable=is_retryable)
        started += 1
    assert (started, world.status.phase, world.status.failed_benchmarks) == (3 * tries, "Running", 3)
    world.is_broken = lambda task: True
    status = world.complete().drain().status
    assert (status.phase, status.best, world.on_volume) == ("Succeeded", None, {1, 2})
    assert "it broke" in status.condition("Benchmarked").message


def test_benchmark_that_cannot_start_does_not_hold_the_run_for_ever():
    world = Busy(benchmarks=MATH, evaluation={"startTimeoutSeconds": 60}).save(1).complete().settle()
    assert world.wait(59).status.phase == "Finishing"
    assert (world.wait(1).wait(60).status.phase, world.status.failed_benchmarks) == ("Succeeded", 2)


def test_job_that_the_api_server_refuses_is_reported_and_holds_up_no_other():
    world = Busy(hub=HUB, benchmarks=MATH).save(1)
    world.step()
    names = [objects[-1]["metadata"]["name"] for objects in world.plan().jobs]
    observed = world.observed(
        refused_jobs={names[1]: Cause("Rejected", "exceeded quota")},
    )
    planned = plan(world.run, observed, Settings(), now=world.now)
    assert [objects[-1]["metadata"]["name"] for objects in planned.jobs] == names[:1]
    assert "exceeded quota" in planned.status.condition("Benchmarked").message


def test_training_stops_after_scores_that_set_no_record_and_misses_no_export():
    world = Busy(
        {0: 0.2, 1: 0.5, 2: 0.4, 3: 0.5, 4: 0.1}.get, hub=HUB, benchmarks=MATH, evaluation={"patience": 2}
    )
    assert world.save(1, 2).drain().status.phase == "Running"
    world.save(3).settle()
    world.exports.append(4)  # saved after the last poll
    world.on_volume.add(4)
    status = world.drain().status
    assert (status.phase, world.reason, world.of("Job")) == ("Succeeded", "StoppedEarly", [])
    assert (status.best.step, status.release.step) == (1, 4)


def test_failed_run_still_publishes_what_it_saved_but_releases_nothing():
    world = Busy(hub=HUB).save(1).settle()
    world.exports.append(2)
    world.on_volume.add(2)
    world.end(world.trainers[0], 137, reason="OOMKilled")
    assert (world.settle().status.phase, world.status.is_settled) == ("Failed", False)
    assert world.drain().status.is_settled
    assert [order.revision for order in world.orders] == ["v1-step-000000001", "v1-step-000000002"]


def test_only_the_publisher_has_the_write_token_and_nothing_of_the_users():
    workers = {
        "image": "mine",
        "env": [{"name": "PYTHONPATH", "value": "/mine"}],
        "tolerations": [{"key": "gpu"}],
    }
    world = Busy(hub=HUB, benchmarks=MATH, workers=workers).save(1)
    publisher, benchmark = world.pod_of("push"), world.pod_of("bench")
    assert [job["metadata"]["name"][11:] for job in world.of("Job") if '"hf"' in json.dumps(job)] == [
        "push1-0"
    ]
    assert ("mine" in json.dumps(publisher), benchmark["containers"][0]["image"]) == (False, "mine")
    assert publisher["tolerations"] == benchmark["tolerations"] == [{"key": "gpu"}]


def test_benchmark_has_resources_of_its_own():
    own = {"name": "math_500", "gpus": 4, "resources": {"requests": {"cpu": 3}}}
    world = Busy(benchmarks=[own], workers={"gpus": 8, "resources": {"requests": {"cpu": 64}}})
    resources = world.pod_of("bench")["containers"][0]["resources"]
    assert resources == {"requests": {"cpu": 3, "memory": "16Gi"}, "limits": {"nvidia.com/gpu": 4}}


@pytest.mark.parametrize(("nodes", "is_bound_to_the_node"), [(1, True), (2, False)])
def test_jobs_on_a_single_node_volume_follow_the_trainer_and_give_way_to_it(nodes, is_bound_to_the_node):
    world = Busy(benchmarks=MATH, workers={"nodes": nodes})
    assert ("affinity" in world.pod_of("bench")) == is_bound_to_the_node
    world.start_pods(*world.jobs().values())
    world.fail(world.trainers[0])
    assert (not world.settle().of("Job", "job")) == is_bound_to_the_node
    world.wait(10).start()
    assert (len(world.of("Job", "job")), world.status.retries) == (1, [])


def test_router_serves_code_benchmarks_after_training_and_never_delays_it():
    world = Busy(benchmarks=[{"name": "lcb_v4"}]).save(1).complete().settle()
    assert (world.status.phase, len(world.of("Deployment"))) == ("Finishing", 1)
    assert not world.drain().of("Deployment")


def test_diverged_weights_are_never_the_best():
    world = Busy({0: 0.1, 1: 0.3, 2: 0.9}.get, benchmarks=MATH, checkpoints={"keep": 2})
    assert world.save(1, 2).drain().status.best.step == 2
    world.progress(3, exports=[1, 2], findings=[Finding(reason="Diverged", message="NaN", since_step=2)])
    assert (world.settle().status.best.step, world.status.display.best) == (1, "1 (+0.200 better)")


def test_suspended_run_stops_its_benchmarks_and_goes_on_publishing():
    spec = {"hub": HUB, "benchmarks": MATH, "workers": {"nodes": 2}}
    world = Busy(**spec).save(1).settle()
    world.edit(**spec, suspend=True)
    assert [task.kind for task in world.settle().jobs()] == ["push"]


def test_side_jobs_join_the_queue_and_may_wait_there_for_ever():
    world = Busy(benchmarks=MATH, scheduling={"queueName": "team"})
    (job,) = world.save(1).complete().settle().wait(10**6).jobs().values()
    assert (job["spec"]["suspend"], job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (True, "team")
    assert world.status.failed_benchmarks == 0


@pytest.mark.slow
def test_status_stays_bounded_when_hundreds_of_exports_wait():
    world = Busy(
        lambda step: 0.9 if step == 7 else 0.5, hub=HUB, benchmarks=MATH, evaluation={"maxConcurrent": 8}
    )
    status = world.save(*range(1, 201)).complete().drain().status
    assert (len(status.checkpoints), status.best.step, world.on_volume) == (MAX_EXPORTS, 7, {7, 200})
    assert {task.step for task in world.done if task.kind == "push"} == set(range(1, 201))
    assert Status.model_validate(status.to_json()) == status


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(1, 10**6), unique=True, max_size=48).map(sorted), st.integers(0, 10**6))
def test_packed_steps_unpack(steps, after):
    assert list(steps_after(pack(steps), after)) == [step for step in steps if step > after]


def test_thousands_of_exports_pack_into_two_series():
    assert len(pack([*range(20, 100_000, 20), 99_993])) == 2


HAPPENINGS = ["pass", "pass", "lost status", "lost status", "save", "work", "work", "evict", "hub", "time"]


@pytest.mark.slow
@settings(derandomize=True, max_examples=40, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.sampled_from(HAPPENINGS), min_size=20, max_size=80), st.integers())
def test_operator_that_dies_at_any_point_runs_each_task_once_and_prunes_nothing_early(happenings, seed):
    random = Random(seed)
    scores = [random.randrange(4) / 4 for _ in range(100)]
    world = Busy(scores.__getitem__, hub=HUB, benchmarks=MATH, evaluation={"maxConcurrent": 2}).save(1)
    for happening in happenings:
        jobs = list(world.jobs().items())
        if happening in ("pass", "lost status"):
            world.step(writes_status=happening == "pass")
        elif happening == "save":
            world.save(len(world.exports) + 1)
        elif happening == "work" and jobs:
            world.work(*random.choice(jobs))
        elif happening == "evict" and jobs:
            (pod,) = world.start_pods(random.choice(jobs)[1])
            pod["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
        elif happening == "hub":
            world.is_hub_down = not world.is_hub_down
        elif happening == "time":
            world.wait(600)
    world.is_hub_down = False
    status = world.complete().drain().wait(600).drain().status
    assert status.phase == "Succeeded"
    counts = {(t.kind, t.step): n for t, n in world.done.items() if t.kind in ("push", "bench")}
    assert counts == {("bench", 0): 1} | {
        (kind, step): 1 for step in world.exports for kind in ("push", "bench")
    }
    assert status.best.step == max([0, *world.exports], key=scores.__getitem__)
    assert world.on_volume == {status.best.step, world.exports[-1]} - {0}
