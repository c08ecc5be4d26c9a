import pytest

from grpo_api.sweep import GRPOSweep
from grpo_api.validation import InvalidRun, parse
from grpo_api.variants import members_of
from support.runs import make_spec, manifest, sweep_manifest

HUB = {"repo": "org/model", "revision": "v1"}


def members(run=None, name="tune", **spec):
    return members_of(
        parse(GRPOSweep, sweep_manifest(run or manifest(), name, **spec), "sweep.yaml"), "sweep.yaml"
    )


def test_each_variant_meets_each_point_of_the_grid():
    variants = [{"name": "full", "unset": ["training.lora"]}, {"set": {"rewards[0].weight": 2}}]
    grid = {"algorithm.beta": [0, 0.1], "training.seed": [1, 2]}
    found = members(manifest(training={"lora": {}}), variants=variants, grid=grid)
    assert [m.run.metadata.name for m in found] == [
        f"tune-{v}-{n}" for v in ("full", 2) for n in (1, 2, 3, 4)
    ]
    assert found[1].run.spec == make_spec(training={"seed": 2})
    assert found[1].changes == "training.lora=(default), algorithm.beta=0, training.seed=2"
    rewards = [{"name": "accuracy", "weight": 2}]
    assert found[6].run.spec == make_spec(
        training={"seed": 1, "lora": {}}, algorithm={"beta": 0.1}, rewards=rewards
    )


@pytest.mark.parametrize(("hub", "first"), [(HUB, "v1-1"), ({"repo": "org/model"}, "tune-1")])
def test_each_run_has_a_revision_of_its_own(hub, first):
    found = members(manifest(hub=hub), variants=[{}, {"set": {"hub.revision": "mine"}}])
    assert [member.run.spec.hub.revision for member in found] == [first, "mine"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"grid": {"training.learningrate": [1, 2]}},
            r"^sweep.yaml: run tune-1 .*did you mean learningRate\?$",
        ),
        ({"grid": {"algorithm.generations": [8, 3]}}, r"run tune-2 \(algorithm.generations=3\).*must divide"),
        ({"grid": {"rewards.3.weight": [1]}}, "rewards.3.weight: the spec has no such place"),
        ({"variants": [{"unset": ["training.lorra"]}]}, "training.lorra: unknown field; did you mean lora"),
        ({"grid": {"model.name.x": [1]}}, "no such place"),
        ({"grid": {key: list(range(200)) for key in "abcdefghijklmnop"}}, "a sweep holds 256"),
        ({"variants": [{"name": "2"}, {}]}, "two runs would be named tune-2"),
        ({"variants": [{"name": "a" * 32}], "name": "longer-name"}, "only 7 characters"),
        ({"variants": [{"set": {"hub": HUB}}] * 2}, "would both publish"),
        ({"variants": [{"set": {"ttlSecondsAfterFinished": 0}}]}, "before its score"),
        (
            {"run": manifest(benchmarks=[{"name": "aime24"}]), "variants": [{"unset": ["benchmarks"]}]},
            "cannot be ranked",
        ),
    ],
)
def test_one_bad_variant_refuses_the_sweep(spec, message):
    with pytest.raises(InvalidRun, match=message):
        members(**spec)


def test_environment_is_not_repeated_in_the_leaderboard():
    (member,) = members(variants=[{"set": {"workers.env": [{"name": "K", "value": "hunter2"}]}}])
    assert member.changes == "workers.env=…"


def test_positions_are_those_of_the_template():
    rewards = [{"name": name} for name in ("accuracy", "format", "tag_count", "length")]
    variant = {"unset": ["rewards.1", "rewards.2"], "set": {"rewards.3.weight": 2}}
    (member,) = members(manifest(rewards=rewards), variants=[variant])
    assert [(reward.name, reward.weight) for reward in member.run.spec.rewards] == [
        ("accuracy", 1),
        ("length", 2),
    ]
