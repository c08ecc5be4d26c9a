"""The clock of a wait for a service that is down."""

import pytest

from grpo_api.errors import Outage
from grpo_trainer.runtime.outage_wait import OutageWait


def test_each_wait_that_is_told_is_ended_once():
    heard = []
    with OutageWait(heard.append, None, Outage) as wait:
        wait.end()
        wait.report("away")
        wait.report("still away")
        wait.end()
        wait.end()
        wait.report("away again")
    assert heard == ["away", "still away", None, "away again", None]


def test_with_no_patience_the_first_failure_is_an_error_and_no_wait():
    heard = []
    with pytest.raises(Outage, match="away"), OutageWait(heard.append, 0, Outage) as wait:
        wait.report("away")
    assert heard == []
