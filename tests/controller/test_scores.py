"""Step 0 can be the best, and a benchmark that has failed loses nothing."""

import json

import pytest

from controller.busy_world import HUB, MATH, Busy
from controller.world import World
from grpo_api.status import MAX_EXPORTS, Status
from grpo_operator.rescoring import MAX_UNSCORED_EXPORTS

THEIRS = {"theirs": {"metadata": {}, "spec": {"accessModes": ["ReadWriteOnce"]}}}
AT_ONCE = {"maxConcurrent": 32}
RISING = {0: 0.2, 1: 0.7, 2: 0.5, 3: 0.4}.get


def broken(scores=RISING, **spec):
    world = Busy(scores, benchmarks=MATH, **spec)
    world.is_broken = lambda task: True
    return world


def mended(world):
    world.is_broken = lambda task: False
    return world


def results(world, field):
    return [getattr(entry.benchmarks[0], field) for entry in world.status.checkpoints]


def test_each_gain_says_better_worse_or_unclear_and_carries_its_count():
    world = Busy({0: 0.5, 1: 0.1, 2: 0.55, 3: 0.9}.get, benchmarks=MATH).save(1, 2, 3).drain()
    assert results(world, "verdict") == [None, "Worse", "Unclear", "Better"]
    assert results(world, "problem_count") == [9] * 4


@pytest.mark.parametrize(
    ("later", "label"), [(0.1, "0 (last -0.400 worse)"), (0.5, "0 (last +0.000 unclear)")]
)
def test_step_0_is_the_best_unless_a_checkpoint_beats_it(later, label):
    world = Busy(lambda step: later if step else 0.5, hub=HUB, benchmarks=MATH).save(1, 2).complete().drain()
    best = world.status.best
    assert (best.step, best.score, best.compared, world.status.display.best) == (0, 0.5, 2, label)
    assert (world.orders[-1].best_commit, world.status.phase) == (None, "Succeeded")


@pytest.mark.parametrize(
    ("repeated", "label"),
    [
        (0.5, "2 (+0.600 better)"),
        (0.9, "2 (-0.100 on similarity, unproven)"),
        (0.69, "2 (+0.110 on similarity, unproven)"),
    ],
)
def test_a_best_checkpoint_that_does_not_beat_similarity_has_a_finding_and_no_tag(repeated, label):
    """The last leads by more than the margin, but not once that is widened for the best of two."""
    world = Busy({0: 0.2, 1: 0.3, 2: 0.8}.get, hub=HUB, benchmarks=MATH)
    world.similarity = {"TopK": 0.2, "Repeated": repeated}
    status, is_beaten = world.save(1, 2).complete().drain().status, "better" in label
    assert (status.display.best, status.best.baseline.name) == (label, "Repeated")
    assert [each.reason for each in status.findings] == ["NoBetterThanSimilarity"] * (not is_beaten)
    assert (world.orders[-1].best_commit is not None, "It beats" in status.best.text) == (is_beaten,) * 2
    assert [each.score for each in status.checkpoints[-1].benchmarks[0].baselines] == [0.2, repeated]


def test_the_finding_on_similarity_outlasts_reports_and_goes_with_a_better_checkpoint():
    world = Busy({0: 0.2, 1: 0.3, 2: 0.8}.get, benchmarks=MATH)
    world.similarity = {"TopK": 0.4}
    assert len(world.save(1).drain().save(2).settle().status.findings) == 1
    assert world.drain().status.findings == []


def follower_of(source, status=None):
    model = {"name": None, "fromRun": {"name": "warm", "export": "Best"}}
    world = World(claims=THEIRS, model=model, workers={"gpus": 1})
    world.source = source.run.to_json() | ({"status": status} if status else {})
    return world.settle()


@pytest.mark.parametrize("is_of_first_release", [False, True])
def test_run_that_follows_a_wrecked_one_loads_the_model_that_that_started_from(is_of_first_release):
    model = {"name": "org/base", "revision": "v2"}
    source = Busy({0: 0.5, 1: 0.1}.get, benchmarks=MATH, model=model).save(1).complete().drain()
    status = source.status.to_json()
    if is_of_first_release:
        status["best"] |= {"step": 1, "score": 0.1}
    world = follower_of(source, status)
    (files,), (job,) = world.of("ConfigMap", "trainer"), world.of("Job", "trainer")
    loaded = json.loads(files["data"]["run.json"])["spec"]["model"]
    assert (loaded["name"], loaded["revision"], "fromRun" in loaded) == ("org/base", "v2", False)
    assert ("GRPO_MODEL_DIR" in json.dumps(job), '"org/base", "--' in json.dumps(job)) == (False, True)


def test_run_that_follows_a_wrecked_one_loads_the_commit_that_that_pinned():
    source = Busy({0: 0.5, 1: 0.1}.get, benchmarks=MATH).save(1).complete().drain()
    status = source.status.to_json()
    status["progress"]["baseCommit"] = "a" * 40
    (files,) = follower_of(source, status).of("ConfigMap", "trainer")
    assert json.loads(files["data"]["run.json"])["spec"]["model"]["revision"] == "a" * 40


def test_run_that_follows_a_wrecked_follower_loads_the_export_that_that_started_from():
    source = Busy({0: 0.5, 1: 0.1}.get, benchmarks=MATH).save(1).complete().drain()
    origin = {
        "run": "SFTRun first (final export)",
        "step": 9,
        "claimName": "theirs",
        "path": "first/exports/9",
    }
    world = follower_of(source, source.status.to_json() | {"origin": origin})
    assert "first/exports/9" in json.dumps(world.of("Job", "trainer"))


def test_best_that_was_never_compared_with_the_start_is_not_followed():
    source = Busy(RISING, benchmarks=MATH)
    source.is_broken = lambda task: task.step == 0
    assert follower_of(source.save(1).complete().drain()).reason == "SourceNotScored"


def test_unscored_exports_are_kept_and_scored_once_time_has_mended_the_cause():
    world = broken().save(1, 2, 3).drain()
    assert (world.on_volume, world.status.failed_benchmarks) == ({1, 2, 3}, 4)
    assert not mended(world).wait(599).jobs()
    world.wait(1).drain()
    assert (results(world, "score"), world.status.failed_benchmarks) == ([0.2, 0.7, 0.5, 0.4], 0)
    assert (world.status.best.step, world.on_volume) == (1, {1, 3})


@pytest.mark.parametrize("hub", [{}, HUB | {"publish": "BestAndLast"}])
def test_run_that_has_succeeded_scores_them_after_a_change_to_its_spec(hub):
    world = broken(hub=hub).save(1, 2, 3).complete().drain()
    assert (world.status.phase, world.status.is_settled, world.on_volume) == ("Succeeded", True, {1, 2, 3})
    assert not mended(world).wait(10**6).jobs()
    world.edit(hub=hub, benchmarks=MATH, checkpoints={"keep": 1}, evaluation={"gpus": 1})
    status = world.drain().status
    assert (status.is_settled, status.best.step, status.condition("Benchmarked").status) == (True, 1, "True")
    if hub:
        final = world.orders[-1]
        assert (final.is_final, final.best_commit, final.scores[0].score) == (
            True,
            status.checkpoint(1).commit,
            0.4,
        )


def test_outage_at_step_0_only_delays_the_gains():
    world = Busy(RISING, hub=HUB, benchmarks=MATH)
    world.is_broken = lambda task: task.step == 0
    assert results(world.save(1, 2, 3).drain(), "gain") == [None] * 4
    status = mended(world).complete().drain().status
    assert (results(world, "gain"), status.best.verdict) == ([None, 0.5, 0.3, 0.2], "Better")
    assert [order for order in world.orders if order.step == 2][-1].scores[0].gain == 0.3
    assert Status.model_validate(status.to_json()) == status


def test_step_that_always_fails_is_not_run_again_for_every_new_score():
    world, tried = Busy(benchmarks=MATH), []
    world.is_broken = lambda task: task.step == 1 and not tried.append(task)
    for step in range(1, 9):
        world.save(step).drain()
    assert (len(tried), 1 in world.on_volume) == (4, True)


def test_published_export_is_not_kept_for_its_score():
    assert broken(hub=HUB).save(1, 2, 3).drain().on_volume == {3}


@pytest.mark.parametrize("way_out", ["mend", "let go"])
def test_training_waits_before_unscored_exports_fill_the_volume(way_out):
    world = broken(lambda step: 0.5, evaluation=AT_ONCE).save(*range(1, MAX_UNSCORED_EXPORTS + 1)).drain()
    assert (world.status.phase, world.reason, world.of("Job")) == ("Suspended", "TooManyUnscored", [])
    evaluation = {"gpus": 1} if way_out == "mend" else {"keepUnscored": False}
    world.is_broken = lambda task: way_out != "mend"
    world.edit(benchmarks=MATH, checkpoints={"keep": 1}, evaluation=AT_ONCE | evaluation)
    world.drain().start()
    assert (world.drain().on_volume, world.status.phase) == ({MAX_UNSCORED_EXPORTS}, "Running")


def test_run_whose_last_export_cannot_be_listed_does_not_succeed_with_an_earlier_one():
    world = broken(evaluation=AT_ONCE).save(*range(1, MAX_EXPORTS + 2)).complete().drain()
    assert (world.status.phase, world.reason, len(world.on_volume)) == (
        "Failed",
        "TooManyUnscored",
        MAX_EXPORTS + 1,
    )
