from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.schedule import KINDS, OF_JOBS, schedule


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 199))
def test_seed_gives_every_kind_alone_or_with_others_and_a_shorter_campaign_is_its_start(seed, fewer):
    rounds = schedule(seed, 200)
    kinds = [kind for round_ in rounds for kind in round_.kinds]
    assert (len(kinds), set(kinds)) == (200, {*KINDS, *OF_JOBS})
    assert all(len({kind.part for kind in round_.kinds}) == len(round_.kinds) for round_ in rounds)
    assert {len(round_.kinds) for round_ in rounds} >= {1, 2, 3}
    start = schedule(seed, fewer)[:-1]
    assert start == rounds[: len(start)]
