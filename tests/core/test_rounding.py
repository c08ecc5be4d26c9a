import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.core.rounding import rounded_at_random

DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(number=st.floats(-1000, 1000, width=32))
def test_each_result_is_a_neighbour_and_their_mean_is_the_number(dtype, number):
    found = rounded_at_random(torch.full((20_000,), number), dtype, "weight")
    low, high = found.min(), found.max()
    assert high in (low, torch.nextafter(low, low.new_tensor(math.inf)))
    distance = float(torch.nextafter(found.abs().max(), low.new_tensor(math.inf))) - float(found.abs().max())
    assert found.double().mean().item() == pytest.approx(number, abs=0.02 * distance, rel=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_number_that_needs_no_rounding_stays(dtype):
    odd = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, torch.finfo(dtype).max])
    numbers = torch.cat([torch.randn(994), odd]).to(dtype).view(10, 100).T
    found = rounded_at_random(numbers.float(), dtype, "weight")
    torch.testing.assert_close(found, numbers, rtol=0, atol=0, equal_nan=True)


def test_draws_follow_from_the_name_and_leave_the_runs_random_state_alone():
    exact, state = torch.rand(1000), torch.get_rng_state()
    first, again, other = (rounded_at_random(exact, torch.bfloat16, name) for name in "aab")
    assert (first.equal(again), first.equal(other), state.equal(torch.get_rng_state())) == (True, False, True)
