"""What the diagnosis advises when the trainer or the samplers wait."""

import json
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_api.findings import NOT_LEARNING, OF_SPEED
from grpo_api.run import changed_fixed_fields
from grpo_trainer.health import diagnose
from health.histories import changed, history_of, timed_rows
from support.runs import make_spec, merged

PLAYED = {"workflow": {"name": "custom", "function": "agent:play"}}
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None, phases=[Phase.generate])


def pool(staleness=0, replicas=4, batch=256, **rollout):
    overlap = {"overlap": True, "maxStaleness": staleness} if staleness else {}
    return {
        "workers": {"gpus": 1},
        "training": {"perDeviceBatchSize": batch},
        "rollout": {"engine": "Pool", "pool": {"replicas": replicas}, **overlap, **rollout},
    }


def sidecar(staleness=0, **rollout):
    return merged(pool(staleness, **rollout), {"rollout": {"engine": "Sidecar", "pool": None}})


def found(spec, rows):
    findings = [each for each in diagnose(history_of(rows, make_spec(**spec))) if each.reason in OF_SPEED]
    return " ".join(f"{each.reason}: {each.message}" for each in findings)


def rows_for(spec, **shares):
    return timed_rows(**{"staleness": spec["rollout"].get("maxStaleness")} | shares)


def settings_in(message):
    return {path: json.loads(value) for path, value in re.findall(r"Set ([\w.]+) to (\w+)", message)}


OVERLAP, STALENESS = {"rollout.overlap": True}, "rollout.maxStaleness"
REPLICAS, GPUS = "rollout.pool.replicas", "rollout.gpus"


@pytest.mark.parametrize(
    ("spec", "shares", "reason", "advised"),
    [
        (sidecar(), {"trainer": 0.6, "samplers": 0.4}, "TrainerWaits", OVERLAP),
        (pool(), {"trainer": 0.8, "samplers": 0.2}, "TrainerWaits", OVERLAP | {REPLICAS: 16}),
        (pool(), {"trainer": 0.2, "samplers": 0.8}, "SamplersWait", OVERLAP | {REPLICAS: 2}),
        (pool(1), {"trainer": 0.6, "late": 0.5, "samplers": 0.05}, "TrainerWaits", {STALENESS: 3}),
        (pool(2), {"trainer": 0.5, "samplers": 0.6}, "TrainerWaits", {STALENESS: 5}),
        (pool(2), {"trainer": 0.15, "samplers": 0.5}, "SamplersWait", {STALENESS: 3}),
        (pool(8), {"trainer": 0.9, "late": 0.8, "samplers": 0.9}, "TrainerWaits", {STALENESS: 16}),
        (pool(2), {"trainer": 0.5, "samplers": 0}, "TrainerWaits", {REPLICAS: 8}),
        # The pool has been resized since the attempt began.
        (pool(2), {"trainer": 0.5, "samplers": 0, "servers": 10}, "TrainerWaits", {REPLICAS: 20}),
        # No more groups are under way than there are servers.
        (pool(1, batch=16), {"trainer": 0.5, "samplers": 0}, "TrainerWaits", {STALENESS: 2}),
        (sidecar(1, gpus=2, tensorParallel=2), {"trainer": 0.6, "samplers": 0}, "TrainerWaits", {GPUS: 6}),
        (pool(4), {"trainer": 0, "samplers": 0.6}, "SamplersWait", {REPLICAS: 2}),
        (sidecar(1, gpus=4), {"trainer": 0, "samplers": 0.8}, "SamplersWait", {GPUS: 1}),
    ],
)
def test_finding_names_the_setting_that_would_end_the_wait(spec, shares, reason, advised):
    message = found(spec, rows_for(spec, **shares))
    assert (message.partition(":")[0], settings_in(message)) == (reason, advised)
    assert f"steps 11 to 30, the trainer waited {shares['trainer']:.0%}" in message


@pytest.mark.parametrize(
    ("spec", "shares", "advice"),
    [
        (sidecar(), {"trainer": 0.7, "grading": 0.5}, "Grading took 50%"),
        (pool(2), {"trainer": 0.7, "grading": 0.5}, "Grading took 50%"),
        (pool(4) | PLAYED, {"staleness": 2}, "in the environment, tools or rewards"),
        (pool(4), {"staleness": 2}, "look for slow rewards"),
        (pool(16), {"late": 0.5}, "shorten the slowest answers"),
        (pool(2), {"late": 0.5, "sampling/importance_sampling_ratio/mean": 0.5}, "would harm learning"),
        (sidecar(1), {"trainer": 0, "samplers": 0.75}, "a new run with about 4 times the trainer's GPUs"),
        (sidecar(1), {"trainer": 0, "time/saving": 100}, "on saving and on sending weights"),
        (sidecar(1) | {"workers": {"gpus": 0}}, {"samplers": 0}, "more CPUs"),
        (
            sidecar() | {"trainerArgs": {"vllm_importance_sampling_correction": False}},
            {},
            "A new run without",
        ),
    ],
)
def test_finding_sets_nothing_where_no_setting_of_this_run_would_help(spec, shares, advice):
    message = found(spec, rows_for(spec, **shares))
    assert (advice in message, settings_in(message)) == (True, {})


def test_both_waiting_at_once_is_put_down_to_rewards_unless_groups_are_too_few_for_the_servers():
    rows = timed_rows(trainer=0.75, samplers=0.75, staleness=1)
    assert found(pool(1), rows).endswith(
        "rewards. Set rollout.maxStaleness to 7 if they have capacity to spare."
    )
    assert found(pool(1, batch=8), rows).endswith("fill the servers. Set rollout.maxStaleness to 7.")


SLOW = timed_rows(staleness=1)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(timed_rows(trainer=0.2, samplers=0.3, staleness=1), id="balanced"),
        pytest.param(timed_rows(10, seconds=600, staleness=1), id="few steps"),
        pytest.param(timed_rows(200, seconds=2, staleness=1), id="little time"),
        pytest.param(
            changed(timed_rows(15, trainer=0, samplers=0, staleness=1), [1], {"time/generating": 3000}),
            id="slow start",
        ),
        *(
            pytest.param(changed(SLOW, [25], {name: 1}), id=name)
            for name in ("outage", "grading/outages", "samplers/lost")
        ),
        pytest.param(changed(SLOW, [30], {"samplers/ready": 0}), id="no servers"),
        pytest.param(changed(SLOW, range(25, 31), {"samplers/ready": 8}), id="just resized"),
        pytest.param(changed(SLOW, range(25, 31), {"attempt": 2}), id="just resumed"),
        pytest.param(timed_rows(), id="overlap just turned on"),
    ],
)
def test_finding_needs_a_long_and_steady_wait(rows):
    assert (found(pool(1), rows), bool(found(pool(1), SLOW))) == ("", True)


def test_finding_comes_for_quick_steps_after_an_outage_and_in_a_large_pool_that_loses_a_server():
    assert "steps 101 to 400" in found(pool(1), timed_rows(400, seconds=2, staleness=1))
    assert "steps 16 to 30" in found(pool(1), changed(SLOW, [15], {"outage": 1}))
    rows = changed(timed_rows(servers=64, staleness=1), [25], {"samplers/lost": 1, "samplers/ready": 63})
    assert "steps 11 to 30" in found(pool(1), rows)


@st.composite
def runs(draw):
    staleness, parallel = draw(st.sampled_from([0, 1, 2, 15, 16, 64])), draw(st.sampled_from([1, 2, 5]))
    servers, batch = draw(st.sampled_from([1, 2, 7, 256])), draw(st.sampled_from([8, 256, 1024]))
    gpus, common = parallel * draw(st.sampled_from([1, 3, 14])), {"batch": batch, "tensorParallel": parallel}
    with_pool = merged(pool(staleness, servers, **common), {"rollout": {"pool": {"gpus": gpus}}})
    spec = draw(st.sampled_from([with_pool, sidecar(staleness, gpus=gpus, **common)]))
    spec |= draw(st.sampled_from([{}, PLAYED]))
    trainer, samplers, grading, late = (draw(st.integers(0, 20)) / 20 for _ in range(4))
    shares = {"trainer": trainer, "samplers": samplers, "grading": grading * trainer, "late": late * trainer}
    return spec, shares | {"servers": servers}


@seeded
@given(runs())
def test_advice_is_whole_and_changes_only_what_the_api_lets_a_started_run_change(run):
    spec, shares = run
    message = found(spec, rows_for(spec, **shares))
    assert (bool(message), "..." in message) == (
        shares["trainer"] >= 0.25 or shares["samplers"] >= 0.35,
        False,
    )
    assert not message.startswith(NOT_LEARNING)
    for path, value in settings_in(message).items():
        for part in reversed(path.split(".")):
            value = {part: value}
        old, new = make_spec(**spec), make_spec(**merged(spec, value))
        assert (new != old, changed_fixed_fields(old, new)) == (True, [])


@seeded
@given(st.integers(1, 40), st.floats(0.05, 100))
def test_advised_pool_ends_the_wait_of_a_run_whose_samplers_share_the_work_evenly(servers, work):
    def advice(count):
        """An update takes a minute, and a batch takes `work` minutes of one server."""
        minutes = max(1, work / count)
        shares = {"trainer": 1 - 1 / minutes, "samplers": 1 - work / count / minutes}
        rows = timed_rows(seconds=60 * minutes, servers=count, staleness=1, **shares)
        return settings_in(found(pool(1, count, batch=1024), rows))

    assert advice(advice(servers).get(REPLICAS, servers)) == {}
