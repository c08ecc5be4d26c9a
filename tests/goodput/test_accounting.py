"""Goodput is right whatever happens to a run, and costs no write."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.world import World
from goodput.lives import Life
from grpo_api.goodput import FIELDS
from grpo_api.status import Status
from grpo_operator import goodput
from grpo_operator.metrics import samples
from grpo_operator.reconcile import _is_harmless

STEP = st.fixed_dictionaries(
    {
        "seconds": st.integers(1, 90),
        "outage": st.sampled_from([0, 0, 0, 7, 150]),
        "hang": st.sampled_from([0, 0, 0, 0, 20]),
        "save": st.sampled_from([0, 0, 4, 30]),
        "is_watched": st.booleans(),
    }
)
ATTEMPT = st.fixed_dictionaries(
    {
        "pull": st.integers(0, 400),
        "is_watched": st.booleans(),
        "load": st.none() | st.integers(1, 40) | st.integers(1, 40),
        "damaged": st.sampled_from([0, 0, 1]),
        "steps": st.lists(STEP, max_size=4),
        "ending": st.sampled_from(["crash", "kill", "freeze", "vanish", "suspend"]),
        "nodes": st.integers(1, 3),
        "pause": st.sampled_from([0, 400, 5000]),
    }
)


def live(life, attempt):
    """Returns by how many seconds the operator cannot know the start-up and the stalls."""
    life.is_watched = attempt["is_watched"]
    life.place(attempt["pull"])
    if attempt["load"] is None:
        life.is_watched = True
        life.look()
        life.kill()
        return 0
    life.load(attempt["load"], damaged=attempt["damaged"])
    was_seen_training = life.is_watched
    for step in attempt["steps"]:
        life.is_watched = step["is_watched"]
        was_seen_training |= life.is_watched
        life.step(step["seconds"], step["outage"], step["hang"])
        if step["save"]:
            life.save(step["save"])
    ending, doubt = attempt["ending"], 0
    if ending == "suspend":
        life.suspend(9, attempt["nodes"])
    elif ending == "freeze":
        life.freeze(200)
    else:
        getattr(life, ending)()
    if ending == "vanish" and not life.is_watched:
        # Nothing is left that says when its pods ended, unless it was last seen taking steps.
        is_known = life.world.status.goodput.accruing == "Kept" and attempt["pause"]
        doubt = 0 if is_known else 300 + attempt["pull"]
    elif ending in ("kill", "freeze") and not was_seen_training:
        doubt = life.truth["Stalls"]
    life.idle(attempt["pause"])
    return doubt


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(ATTEMPT, max_size=4))
def test_parts_are_those_of_the_true_account_and_add_up(attempts):
    life, doubt = Life(), 0
    for attempt in attempts:
        doubt += live(life, attempt)
        counted = Status.model_validate(life.world.status.to_json()).goodput
        assert sum(counted.parts().values()) == pytest.approx(counted.allocated_seconds)
    life.is_watched = True
    life.place(5)
    life.load(5)
    life.step(10)
    life.finish()
    life.idle(1000)
    found = life.goodput
    for part in FIELDS:
        within = doubt if part in ("StartUp", "Stalls") else 0
        assert found.parts()[part] == pytest.approx(life.truth[part], abs=within + 0.01), part
    assert found.share == pytest.approx(life.truth["Kept"] / found.allocated_seconds, abs=1e-4)
    if not any(attempt["ending"] == "vanish" for attempt in attempts):
        assert found.allocated_seconds == pytest.approx(life.truth.total())


def training(steps=2):
    life = Life()
    life.place(30)
    life.load(20)
    for _ in range(steps):
        life.step(40)
    return life


def parts(life):
    return {part: seconds for part, seconds in life.goodput.parts().items() if seconds}


@pytest.mark.parametrize("ending", ["crash", "kill"])
def test_unsaved_steps_are_redone_as_soon_as_their_attempt_ends(ending):
    life = training()
    life.save(5)
    life.step(40)
    assert (life.goodput.kept_seconds, life.goodput.unsaved_seconds) == (120, 40)
    getattr(life, ending)()
    life.idle(1000)
    assert parts(life) == {"StartUp": 50, "Kept": 80, "Saves": 5, "Redone": 40}


def test_suspended_run_keeps_its_steps_and_counts_no_time():
    life = training()
    life.suspend(9, nodes=1)
    assert parts(life) == {"StartUp": 50, "Kept": 80, "Saves": 9}


def test_pods_that_went_while_the_operator_was_away_count_until_their_trainers_last_note():
    life = training()
    life.is_watched = False
    for _ in range(10):
        life.step(60)
    life.save(5)
    life.vanish()
    life.idle(9000)
    life.is_watched = True
    life.place(30)
    life.load(20)
    life.step(40)
    assert parts(life) == {"StartUp": 100, "Kept": 720, "Saves": 5}


def test_time_passes_in_every_state_with_no_write():
    def is_quiet():
        before = life.world.status
        life.world.report = life.reporter and life.reporter.report()
        return life.world.plan().status == before

    life = Life()
    life.place(1)
    life.is_watched = False
    life.spend(900, "StartUp")
    assert (is_quiet(), parts(life)) == (True, {"StartUp": 901})
    life.is_watched = True
    life.load(1)
    life.step(40)
    life.is_watched = False
    life.spend(10, "Kept")
    assert is_quiet()
    life.is_watched = True
    life.spend(200, "Stalls", works=False)
    life.is_watched = False
    life.spend(500, "Stalls", works=False)
    assert (is_quiet(), parts(life)) == (True, {"StartUp": 902, "Kept": 50, "Stalls": 700})


def test_a_count_needs_no_fresh_look_at_the_cluster():
    life = training()
    life.is_watched = False
    life.step(40)
    life.world.report = life.reporter.report()
    planned = life.world.plan()
    assert planned.status.goodput.kept_seconds == 120
    assert _is_harmless(life.world.status, planned)


def old_trainer():
    world = World()
    for pod in world.settle().start_pods():
        pod["status"]["startTime"] = world.now.isoformat()
    world.settle().wait(20)
    world.progress(0)
    world.settle().wait(80)
    world.progress(3, seconds={"loading": 10, "generating": 50, "updating": 15, "saving": 5})
    return world.settle()


def test_older_trainer_is_counted_by_the_times_of_its_steps():
    found = old_trainer().status.goodput.parts()
    assert found == {"Kept": 65, "StartUp": 20, "Stalls": 0, "Redone": 10, "Saves": 5}


def test_run_that_an_older_operator_started_goes_on_from_an_estimate():
    world = old_trainer()
    world.run = world.run.model_copy(update={"status": world.status.model_copy(update={"goodput": None})})
    exported = {
        label: value for name, label, value in samples(world.status, world.now) if "allocated" in name
    }
    assert exported == {"Kept": 65, "StartUp": 10, "Stalls": 0, "Redone": 20, "Saves": 5}
    assert world.settle().status.goodput.parts() == exported


def test_killed_grpo_run_counts_nothing_until_it_is_started_again():
    life = training()
    life.idle(9000)
    stopped = goodput.released(life.world.status.goodput, life.world.now, was_killed=True)
    assert (stopped.allocated_seconds, stopped.accruing, stopped.gap.end_time) == (130, None, life.world.now)
