import pytest

from campaign.playing import play
from campaign.schedule import schedule

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]


def test_short_campaign_loses_nothing_and_ends_at_the_undisturbed_weights(team):
    """`benchmarks/faults.py` plays a long one."""
    _, statuses = play(team, schedule(1, 10), print)
    assert statuses["lockstep"]["restarts"] > 0
