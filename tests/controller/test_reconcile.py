"""Whole passes, against an API server and a pod that are played here."""

from controller.busy_world import MATH, Busy
from controller.passes import ApiServer, reconcile
from controller.world import World


def test_progress_of_a_newer_format_is_refused_in_the_status_and_restarts_nothing():
    world = World()
    world.start()
    answer = world.progress(3).to_json()
    status = reconcile(ApiServer(world), answer | {"formatVersion": 99})
    stalled = status.condition("Stalled")
    assert (status.phase, status.progress) == ("Running", None)
    assert (stalled.status, stalled.reason, "Upgrade" in stalled.message) == ("Unknown", "NewerFormat", True)
    status = reconcile(ApiServer(world), answer)
    assert (status.progress.step, status.condition("Stalled").status) == (3, "False")


def test_webhook_that_is_down_holds_up_no_status_and_costs_no_benchmark():
    world = Busy(benchmarks=MATH, restarts={"limit": 0}).save(1)
    world.step()
    status = reconcile(ApiServer(world, is_webhook_down=True), world.progress(2, exports=[1]).to_json())
    assert (status.progress.step, status.failed_benchmarks) == (2, 0)
    assert status.condition("Benchmarked").reason == "WebhookUnavailable"
