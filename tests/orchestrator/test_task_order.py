"""Which tasks each batch plays."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.training import PromptMemory
from grpo_trainer.orchestrator import saved_places
from grpo_trainer.orchestrator.refill import Refill
from grpo_trainer.orchestrator.task_order import Stock, Task, TaskOrder

STOCKS = st.lists(st.builds(Stock, st.none() | st.integers(1, 9), st.floats(0.1, 10)), min_size=2, max_size=5)


def drawn(order, batches):
    return [task for batch in batches for task in order.draw(batch)]


def test_each_epoch_has_each_prompt_once_and_another_order():
    order = TaskOrder([Stock(13)], per_batch=4, seed=1)
    first, second = drawn(order, range(3)), drawn(order, range(3, 6))
    assert (len(set(first)), len(set(second)), first != second) == (12, 12, True)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.none() | st.integers(4, 20), st.integers(0, 12))
def test_skipping_batches_is_like_drawing_them(size, batches):
    played, skipped = (TaskOrder([Stock(size)], per_batch=4, seed=3) for _ in range(2))
    drawn(played, range(batches))
    skipped.skip(batches)
    assert skipped.draw(batches) == played.draw(batches)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(STOCKS, st.integers(1, 6))
def test_sources_keep_their_shares_and_each_goes_through_all_its_prompts(stocks, per_batch):
    tasks, total = drawn(TaskOrder(stocks, per_batch, seed=0), range(30)), sum(each.weight for each in stocks)
    for source, stock in enumerate(stocks):
        own = [task.index for task in tasks if task.source == source]
        assert abs(len(own) - len(tasks) * stock.weight / total) < 2
        uses = Counter(own)
        assert max(uses.values(), default=0) <= (len(own) // stock.size + 1 if stock.size else 1)


def test_saved_places_continue_each_source_with_its_memory(tmp_path):
    stocks, memory = [Stock(5, 3), Stock(7, 1), Stock(None, 1)], PromptMemory(groups=1, chance=0.2)
    first, second = (TaskOrder(stocks, 3, seed=0, memory=memory) for _ in range(2))
    first.remember((task, task.index % 2 == 0) for task in drawn(first, range(5)))
    saved_places.save(first.bookmark(), tmp_path)
    saved_places.restore(second, tmp_path, batches=5)
    assert second.set_aside == first.set_aside > 0
    assert drawn(second, range(5, 12)) == drawn(first, range(5, 12))


def test_prompt_is_set_aside_after_its_useless_groups_and_one_that_teaches_brings_it_back():
    order, task = TaskOrder([Stock(2)], 1, seed=0, memory=PromptMemory(groups=2, chance=0.1)), Task(0, 1)
    counts = []
    for was_useless in (True, True, False):
        order.remember([(task, was_useless)])
        counts.append(drawn(order, range(1000)).count(task))
    assert (abs(counts[0] - 500) <= 1, 60 < counts[1] < 125, abs(counts[2] - 500) <= 1) == (True, True, True)


def test_further_rounds_fill_the_gaps_in_order_and_from_their_own_source():
    refill, sources = Refill([0, 0, 1], [True, False, True]), [0, 0, 1]
    spares = [[True] * 3, [False, False, True], [False] * 3]
    assert [refill.fill(sources, each) for each in spares] == [{}, {0: 0}, {2: 2}]
    assert not refill.has_gaps
    assert refill.metrics == {"sampling/extra_rounds": 3, "sampling/equal_groups": 6 / 12}
