"""A new checkpoint earns a run its restarts back, and nothing else does."""

from datetime import timedelta

import pytest

from controller.world import World

RESTARTS = {"limit": 2, "backoffSeconds": 10}


def crash(world, *, step, saved_step=0, exports=()):
    """Runs an attempt up to `step`, crashes it, and waits until the next is due."""
    (pod,) = world.start()
    world.report = world.progress(step, 10_000, exports).model_copy(update={"saved_step": saved_step})
    world.settle().fail(pod)
    return world.settle().wait(3600).status


def test_run_survives_any_number_of_faults_with_a_checkpoint_between_them():
    world = World(restarts=RESTARTS)
    for number in range(1, 11):
        crash(world, step=100 * number + 5, saved_step=100 * number)
        status = crash(world, step=100 * number + 7, saved_step=100 * number)
    assert (status.phase, status.crashes, status.restarts, status.saved_step) == ("Restarting", 2, 20, 1000)


def test_backoff_starts_over_too():
    world = World(restarts=RESTARTS)
    waits = []
    for saved_step in (10, 10, 20):
        last = crash(world, step=25, saved_step=saved_step).last_interruption
        waits.append(last.retry_time - last.time)
    assert waits == [timedelta(seconds=seconds) for seconds in (10, 20, 10)]


@pytest.mark.parametrize(
    "attempts",
    [
        pytest.param([(0, 0)] * 3, id="dies while loading"),
        pytest.param([(15, 10)] * 3, id="dies at the same step"),
        pytest.param([(11, 10), (14, 10), (19, 10)], id="gets further but saves nothing"),
        pytest.param([(21, 20), (12, 10), (21, 20)], id="saves again what was found damaged"),
    ],
)
def test_run_that_gets_nowhere_ends(attempts):
    world = World(restarts=RESTARTS)
    phases = [crash(world, step=step, saved_step=saved).phase for step, saved in attempts]
    assert phases == ["Restarting", "Restarting", "Failed"]
    assert world.status.condition("Failed").message == (
        "3 crashes with no new checkpoint, and spec.restarts.limit is 2. The last: Rank 0: it broke"
    )


def test_limit_of_0_retries_nothing():
    assert crash(World(restarts={"limit": 0}), step=15, saved_step=10).phase == "Failed"


def test_export_shows_a_checkpoint_where_the_image_reports_none():
    world = World(restarts=RESTARTS)
    for last in range(10, 60, 10):
        status = crash(world, step=last + 5, exports=range(10, last + 1, 10))
    assert (status.phase, status.crashes) == ("Restarting", 1)
