"""A rank is slow by its own time for its own tokens."""

import copy
import random

import pytest
import torch

from grpo_trainer.runtime.pace import Comparison, LayerTimer


def found_after(steps, pace_of, ranks=4, comparison=None):
    comparison, draw = comparison or Comparison(), random.Random(0)
    return [comparison.add([pace_of(rank, draw) for rank in range(ranks)]) for _ in range(steps)]


def uneven(slow=(), ratio=1.5):
    def pace_of(rank, draw):
        tokens = draw.uniform(950, 1050)
        return tokens * 1e-4 * draw.uniform(0.97, 1.03) * (ratio if rank in slow else 1), tokens

    return pace_of


@pytest.mark.parametrize(("ranks", "slow"), [(2, [0]), (8, [5]), (16, range(8, 16))])
def test_rank_that_is_always_slow_is_found_and_the_finding_stays_as_it_is(ranks, slow):
    found = found_after(40, uneven(slow), ranks)
    assert found[:17] == [None] * 17
    (finding,) = set(found[19:])
    assert (finding.rank in slow, finding.ratio) == (True, pytest.approx(1.5, abs=0.06))


@pytest.mark.parametrize(
    "pace_of",
    [
        pytest.param(uneven(), id="equal ranks"),
        pytest.param(lambda rank, _: (0.3, 3000) if rank == 1 else (0.1, 1000), id="more tokens"),
        pytest.param(lambda rank, _: (0.05, 10) if rank == 1 else (0.1, 1000), id="few tokens"),
        pytest.param(lambda rank, draw: (draw.choice([0.1, 0.1, 0.2]), 1000), id="now one, now another"),
        pytest.param(lambda rank, _: (2e-4 if rank else 1e-4, 1000), id="too short to tell"),
        pytest.param(lambda rank, _: (0.0, 0.0), id="nothing timed"),
    ],
)
def test_no_rank_is_slow(pace_of):
    assert set(found_after(60, pace_of)) == {None}


def test_finding_goes_once_the_rank_keeps_up():
    comparison = Comparison()
    found_after(20, uneven([2]), comparison=comparison)
    later = found_after(12, uneven(), comparison=comparison)
    assert (later[5].rank, later[-1]) == (2, None)


def test_timer_counts_the_work_of_training_passes_and_changes_no_gradient():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 8), torch.nn.Linear(8, 1))
    plain, timer, inputs = copy.deepcopy(model), LayerTimer(), torch.rand(3, 5, 8)
    assert timer.take(model) == (0, 0)
    with torch.no_grad():
        model(inputs)
    for each in (model, plain):
        each(inputs).sum().backward()
    seconds, work = timer.take(model)
    assert (seconds > 0, work) == (True, 15 * 2 * 8 * 16)
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )
    timer.stop()
    model(inputs)
    assert timer.take(model) == (0, 0)


def test_timer_leaves_out_hooks_that_wait_even_if_they_are_added_later(monkeypatch):
    layer, timer, clock = torch.nn.Linear(4, 4), LayerTimer(), [0.0]

    def wait(*_):
        clock[0] += 100

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    timer.take(layer)
    layer.register_forward_pre_hook(wait)
    layer.register_forward_hook(wait, prepend=True)
    layer(torch.ones(4))
    assert (timer.take(layer), clock) == ((0, 16), [200])


@pytest.mark.acceptance
def test_timer_breaks_no_compiled_graph():
    model, timer = torch.nn.Sequential(torch.nn.Linear(4, 4)), LayerTimer()
    timer.take(model)
    torch.compile(model, backend="eager", fullgraph=True)(torch.ones(4))
    assert timer.take(model) == (0, 0)
