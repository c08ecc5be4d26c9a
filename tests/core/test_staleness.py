"""The window of groups that are sampled ahead of training."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.core.staleness import Window


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 15), st.booleans(), st.integers(0, 999))
def test_each_group_is_taken_once_and_in_time_in_whatever_order_they_finish(
    size, bound, batches, starts_due, seed
):
    window, chance = Window(size, bound), random.Random(seed)
    eagerness, uselessness = chance.random() ** 2, chance.choice([0, 0.4])
    launched, running, taken, replaced = {}, [], [], []

    def launch(serial, batch):
        launched[serial] = batch
        running.append(serial)

    def finish_one(batch, may_replace):
        # The oldest is seldom the one to finish. With none running this fails, as the learner would hang.
        serial = running.pop(max(chance.randrange(len(running)) for _ in range(2)))
        window.finish(serial)
        if may_replace and chance.random() < uselessness:
            replaced.append(serial)
            launch(window.replace(serial, batch), batch)

    for batch in range(batches):
        for at in range(window.wanted(batches - batch)):
            launch(window.launch(batch, is_due_at_once=starts_due and batch == 0 and at < size), batch)
        while (serials := window.take(batch)) is None:
            finish_one(batch, may_replace=True)
        assert len(serials) == size
        assert not set(serials) & set(running)
        assert all(batch - launched[serial] <= bound for serial in serials)
        taken += serials
        for _ in range(round(eagerness * len(running))):
            finish_one(batch, may_replace=False)
    assert sorted(taken + replaced) == list(launched)


def test_late_group_is_passed_over_until_it_is_due_and_then_waited_for():
    window, taken = Window(2, max_staleness=2), []
    for batch in range(3):
        for serial in [window.launch(batch) for _ in range(window.wanted(100))]:
            if serial:
                window.finish(serial)
        taken.append(window.take(batch))
    assert (taken, window.has_finished_a_batch) == ([[1, 2], [3, 4], None], True)
    window.finish(0)
    assert window.take(2) == [0, 5]


def lags(bound, finishes_in_time):
    """By how many batches each batch is behind, if samplers finish everything or only what is waited for."""
    window, launched, running, found = Window(8, bound), {}, [], []
    for batch in range(40):
        for _ in range(window.wanted(1000)):
            running.append(window.launch(batch))
            launched[running[-1]] = batch
        while (serials := window.take(batch)) is None:
            window.finish(running.pop(0))
        found.append(batch - launched[serials[0]])
        while finishes_in_time and running:
            window.finish(running.pop(0))
    return found


def test_staleness_stays_low_while_the_samplers_keep_up_and_reaches_the_bound_if_not():
    assert (max(lags(16, finishes_in_time=True)[20:]), lags(16, finishes_in_time=False)[-1]) == (2, 16)
