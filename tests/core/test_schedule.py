"""Which slices of which batches make each step."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.core.schedule import Schedule

SCHEDULES = st.builds(Schedule, st.integers(1, 5), st.integers(1, 5), st.integers(1, 3), st.integers(1, 7))


def steps_of(schedule, batch, done, last_batch):
    """Each step, as its pairs of a batch and a slice, its size and its epoch."""
    steps, slices = [], []
    for number in range(batch, last_batch):
        for part in schedule.parts(number, done if number == batch else 0):
            slices += [(number, each) for each in part.slices]
            if part.ends_step:
                steps.append((slices, part.step_size, part.epoch))
                slices = []
    return steps


def test_step_can_span_batches_and_is_short_at_the_end_of_an_epoch():
    assert [slices for slices, _, _ in steps_of(Schedule(3, 3, 1, 2), 0, 0, 3)] == [
        [(0, 0), (0, 1)],
        [(0, 2), (1, 0)],
        [(1, 1), (1, 2)],
        [(2, 0), (2, 1)],
        [(2, 2)],
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(SCHEDULES)
def test_each_slice_is_used_once_in_each_iteration(schedule):
    steps = steps_of(schedule, 0, 0, 2 * schedule.batches_per_epoch)
    uses = Counter(pair for slices, _, _ in steps for pair in slices)
    assert set(uses.values()) == {schedule.iterations}
    assert len(uses) == 2 * schedule.batches_per_epoch * schedule.slices_per_batch
    assert all(len(slices) == size <= schedule.slices_per_step for slices, size, _ in steps)
    assert (len(steps), steps[-1][2]) == (2 * schedule.steps_per_epoch, 2)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(SCHEDULES, st.integers(0, 30))
def test_starting_after_some_steps_gives_the_rest(schedule, taken):
    last = 3 * schedule.batches_per_epoch
    assert steps_of(schedule, *schedule.start_after(taken), last) == steps_of(schedule, 0, 0, last)[taken:]
