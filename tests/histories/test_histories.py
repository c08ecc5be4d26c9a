import pytest

from histories.history import play


def test_never_two_live_attempts_and_never_a_leaked_child():
    seen = play(range(40))
    assert min(seen[what] for what in ("lost news", "lost answers", "handover", "Succeeded", "Deleted")) > 0
    assert seen["attempts"] > 50


def test_late_replica_leaves_nothing_of_an_earlier_attempt():
    assert play([1057])["Succeeded"] == 1


def test_jobset_that_was_deleted_unseen_does_not_lend_its_number():
    assert play([1183])["attempts"] > 1


def test_child_that_came_and_went_unseen_does_not_hold_a_run_up():
    assert play([88632])["Succeeded"] == 1


@pytest.mark.acceptance
def test_many_more():
    assert play(range(40, 1000))["starts beside pods that are ending"] > 0
