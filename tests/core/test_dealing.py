"""The weights of tokens in the loss, and the dealing of sequences to ranks."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.core.dealing import Dealer, Summary, slices_by_rank, slices_of_whole
from grpo_trainer.core.packing import Packing
from grpo_trainer.core.schedule import Part


def summary(tokens, has_advantage=True, prompt=0):
    return Summary(bytes([prompt]), 3, tokens, tokens, has_advantage)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("dapo", [1 / 12] * 4),
        ("bnpo", [1 / 8, 1 / 8, 1 / 16, 1 / 16]),
        ("grpo", [1 / 4, 1 / 12, 1 / 8, 1 / 24]),
        ("dr_grpo", [1 / 40] * 4),
        ("luspo", [1 / 4] * 4),
    ],
)
def test_weights_on_two_ranks_are_those_worked_out_by_hand(loss, expected):
    slices, summaries = slices_by_rank([[0, 1], [0, 1]], 1), list(map(summary, (1, 3, 2, 6)))
    deal = Dealer(loss, 10, True, 2, None).deal(Part((0,), 1, True, 1), slices, summaries)
    assert [deal.token_weights[at] for at in range(4)] == pytest.approx(expected)
    assert deal.micro_batches == [[[0, 1], [2, 3]]]


SUMMARIES = st.lists(st.builds(summary, st.integers(0, 40), st.booleans(), st.integers(0, 3)), max_size=24)
PACKINGS = st.builds(Packing, st.integers(1, 100), st.booleans(), st.integers(1, 4), st.booleans())


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(SUMMARIES, PACKINGS, st.integers(1, 4))
def test_each_sequence_that_adds_to_the_loss_goes_to_one_rank_once(summaries, packing, ranks):
    slices = slices_of_whole(range(len(summaries)), 1)
    deal = Dealer("dapo", 40, False, ranks, packing).deal(Part((0,), 1, True, 1), slices, summaries)
    dealt = sorted(at for by_rank in deal.micro_batches for own in by_rank for at in own)
    wanted = [each.loss_tokens and (each.has_advantage or packing.needs_all) for each in summaries]
    assert dealt == [at for at, is_wanted in enumerate(wanted) if is_wanted]
    assert {len(by_rank) for by_rank in deal.micro_batches} <= {ranks}
    if any(each.loss_tokens for each in summaries):  # those that get no pass still count
        assert sum(w * summaries[at].loss_tokens for at, w in deal.token_weights.items()) == pytest.approx(1)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(SUMMARIES, PACKINGS, st.integers(1, 3), st.integers(2, 4))
def test_ranks_that_share_passes_get_what_one_rank_would(summaries, packing, teams, size):
    given = Part((0,), 1, True, 1), slices_of_whole(range(len(summaries)), 1), summaries
    alone = Dealer("dapo", 40, False, teams, packing).deal(*given)
    shared = Dealer("dapo", 40, False, teams * size, replace(packing, ranks_per_pass=size)).deal(*given)
    assert shared.micro_batches == [
        [own for own in turn for _ in range(size)] for turn in alone.micro_batches
    ]
    assert (shared.token_weights, shared.trained) == (alone.token_weights, alone.trained)
