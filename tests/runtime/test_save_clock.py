"""Saves that are due by time."""

import json
from itertools import count, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer import train
from grpo_trainer.retriever import train as retriever_train
from grpo_trainer.runtime import save_clock
from grpo_trainer.runtime.save_clock import SaveClock
from support.in_process import run_here
from support.runs import make_spec, retriever_manifest, sft_manifest, tiny_manifest

HOUR = 3600


def times_of_saves(batch_seconds, held=0, writing=HOUR):
    now, saves = 0.0, [0.0]
    clock = SaveClock(make_spec().checkpoints.max_interval_seconds, lambda: now)
    for seconds in batch_seconds:
        now += seconds
        if clock.is_due() or clock.is_worthwhile():
            clock.restart()
            clock.held_seconds, clock.writing_seconds = held, writing
            saves.append(now)
    return [*saves, now]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(20, 3000), st.lists(st.floats(0, 300), min_size=200, max_size=200))
def test_hour_does_not_pass_without_a_save(usual, delays):
    times = times_of_saves([usual + delay for delay in delays])
    assert max(later - earlier for earlier, later in pairwise(times)) <= HOUR


@pytest.mark.parametrize(
    ("held", "writing", "interval"), [(0.1, 5, 600), (0.1, 120, 1200), (50, 60, 1200), (600, 600, 3240)]
)
def test_cheap_saves_come_often_and_dear_ones_once_an_hour(held, writing, interval):
    _, first, second, third, *_ = times_of_saves([10] * 1000, held, writing)
    assert (first, second - first, third - second) == (600, interval, interval)


def test_save_that_is_under_way_brings_no_other_before_the_limit():
    clock = SaveClock(HOUR, count(step=700).__next__)
    clock.restart()
    assert (clock.is_due(), clock.is_worthwhile()) == (False, False)


def test_batches_that_take_over_an_hour_are_each_saved():
    assert times_of_saves([5000] * 3)[1:-1] == [5000, 10_000, 15_000]


@pytest.mark.parametrize("kind", ["GRPORun", "SFTRun", "RetrieverRun"])
def test_save_by_time_has_no_export(tmp_path, tiny_model, tiny_encoder, monkeypatch, kind):
    # Each look at the clock finds it 2 minutes later, so two steps fill the limit.
    monkeypatch.setattr(save_clock, "monotonic", count(step=120).__next__)
    spec = {"checkpoints": {"every": 100, "keep": 9, "maxIntervalSeconds": 360}, "training": {"maxSteps": 6}}
    document = {
        "GRPORun": tiny_manifest(tiny_model, **spec),
        "SFTRun": sft_manifest(tiny_model, **spec),
        "RetrieverRun": retriever_manifest(tiny_encoder, **spec),
    }[kind]
    run_here((retriever_train if kind == "RetrieverRun" else train).train, tmp_path, document, 1)
    report = json.loads((tmp_path / "progress.json").read_text())
    assert [int(path.name[5:]) for path in sorted(tmp_path.glob("checkpoints/step-*"))] == [2, 4, 6]
    assert (report["exports"], report["savedStep"]) == ([6], 6)
