"""Which layouts a checkpoint may go on with."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints.resize_cases import RESIZES, before_and_after, layout
from grpo_api.resizing import problems_of_resize
from grpo_api.run import changed_fixed_fields
from grpo_api.validation import parse_run
from support.runs import make_spec


@pytest.mark.parametrize(("kind", "rest", "change", "refusal"), [case[:4] for case in RESIZES])
def test_layout_may_change_if_the_batch_does_not(kind, rest, change, refusal):
    old, new = (parse_run(each, "test").spec for each in before_and_after(kind, rest, change))
    said = "\n".join(f"{each.field}: {each.message}" for each in changed_fixed_fields(old, new))
    assert re.search(refusal, said) if refusal else not said


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(1, 12), st.sampled_from([None, 3]))
def test_values_that_a_refusal_names_work(first, nodes, steps_per_generation):
    def spec(nodes, size, passes):
        rest = {
            "algorithm": {"generations": 2},
            "trainerArgs": {"steps_per_generation": steps_per_generation},
        }
        return make_spec(**layout(nodes, 2, size, passes), **rest)

    old, (_, size, passes) = spec(*first), first
    for problem in problems_of_resize(old, spec(nodes, size, passes)):
        if found := re.search(r"BatchSize to (\d+) and \w+ to (\d+)", problem.message):
            assert not problems_of_resize(old, spec(nodes, int(found[1]), int(found[2])))
        else:
            ranks = map(int, problem.message.rpartition("can be ")[2].split(" or "))
            shared = old.step_size // passes if steps_per_generation else old.step_size
            assert all(shared % each == 0 for each in ranks)
