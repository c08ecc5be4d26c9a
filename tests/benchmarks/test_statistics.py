"""Properties of the estimators, and the coverage of the interval. Run with -s to see the figures."""

import math
import random
from itertools import combinations
from statistics import fmean, stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.benchmarks.statistics import mean_and_stderr, paired_gain, pass_at_k, pass_rates

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
rewards = st.lists(st.integers(-1000, 1000).map(lambda n: n / 8), min_size=1, max_size=3)
passes = st.lists(st.sampled_from([0.0, 1.0]), min_size=1, max_size=3)
pairs = st.one_of(*(st.lists(st.tuples(kind, kind), min_size=1, max_size=12) for kind in (rewards, passes)))


def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample():
    for samples in range(1, 8):
        for correct in range(samples + 1):
            outcomes = [1] * correct + [0] * (samples - correct)
            for k in range(1, samples + 1):
                assert pass_at_k(samples, correct, k) == pytest.approx(
                    fmean(map(any, combinations(outcomes, k)))
                )


@seeded
@given(st.integers(1, 64), st.integers(1, 64), st.floats(0, 1))
def test_pass_at_k_is_unbiased(one, other, chance):
    k, samples = sorted([one, other])
    expected = sum(
        math.comb(samples, c) * chance**c * (1 - chance) ** (samples - c) * pass_at_k(samples, c, k)
        for c in range(samples + 1)
    )
    assert expected == pytest.approx(1 - (1 - chance) ** k, abs=1e-9)


def test_pass_rates_need_verdicts_and_enough_samples_of_every_problem():
    assert pass_rates([[1, 0, 0, 0], [0, 0, 0]]) == {1: 0.125, 2: 0.25, 3: 0.375}
    assert pass_rates([[0.5, 1]]) == {}


def test_the_error_is_over_problems_and_more_samples_of_a_settled_problem_do_not_shrink_it():
    assert mean_and_stderr([[1], [0], [0], [1]]) == pytest.approx((0.5, stdev([1, 0, 0, 1]) / 2))
    assert mean_and_stderr([[1] * 64, [0], [0] * 9, [1]]) == mean_and_stderr([[1], [0], [0], [1]])
    assert mean_and_stderr([[1, 0]]) == (0.5, 0)


@seeded
@given(pairs)
def test_the_interval_has_width_holds_the_gain_and_mirrors(pairs):
    before, after = zip(*pairs, strict=True)
    gain, back = paired_gain(before, after), paired_gain(after, before)
    assert gain.low <= gain.mean <= gain.high
    assert gain.low < gain.high
    assert gain.mean == pytest.approx(mean_and_stderr(after)[0] - mean_and_stderr(before)[0])
    assert (back.mean, back.low, back.high) == pytest.approx((-gain.mean, -gain.high, -gain.low))


@seeded
@given(pairs, st.sampled_from([0.001, 7, 1000]), st.sampled_from([-3, 0.5]))
def test_the_verdict_does_not_depend_on_the_unit_of_a_reward(pairs, factor, shift):
    before, after = zip(*pairs, strict=True)
    scaled = ([[value * factor + shift for value in values] for values in side] for side in (before, after))
    assert (paired_gain(*scaled).low > 0) == (paired_gain(before, after).low > 0)


@pytest.mark.parametrize(("problems", "needed"), [(4, 4), (10, 5), (30, 5), (500, 6)])
def test_a_few_lucky_problems_are_no_gain(problems, needed):
    def is_gain(won):
        return paired_gain([[0]] * problems, [[1]] * won + [[0]] * (problems - won)).low > 0

    assert [won for won in range(needed + 1) if is_gain(won)] == [needed]
    assert paired_gain([[0]], [[1]]).low < 0


def _verdicts(samples, chances):
    def draw(generator):
        return [[float(generator.random() < p) for _ in range(samples)] for p in chances(generator)]

    return draw


def _rewards(generator):
    level = generator.gauss(0, 1)
    return [level + generator.expovariate(1)], [level + generator.expovariate(1) + 0.2]


# How one problem's values before and after are drawn, and the true gain.
WORLDS = {
    "no change, 1 sample": (_verdicts(1, lambda g: [g.random()] * 2), 0),
    "no change, rare successes": (_verdicts(1, lambda g: [0.03, 0.03]), 0),
    "no change, 16 samples": (_verdicts(16, lambda g: [g.betavariate(0.3, 0.7)] * 2), 0),
    "a tenth is learned": (_verdicts(1, lambda g: [0, g.random() < 0.1]), 0.1),
    "all improve, 4 samples": (_verdicts(4, lambda g: [p := g.random() * 0.7, p + 0.3]), 0.3),
    "from nothing to most": (_verdicts(1, lambda g: [0.02, 0.8]), 0.78),
    "a skewed reward": (_rewards, 0.2),
}


def check_coverage(problems, trials, slack):
    for name, (draw, truth) in WORLDS.items():
        generator = random.Random(0)
        gains = [
            paired_gain(*zip(*(draw(generator) for _ in range(problems)), strict=True)) for _ in range(trials)
        ]
        covered = fmean(gain.low <= truth <= gain.high for gain in gains)
        overstated = fmean(gain.low > truth for gain in gains)
        print(f"{problems:4} problems, {name}: covered {covered:.3f}, overstated {overstated:.3f}")
        assert covered >= 0.95 - slack, name
        assert overstated <= 0.025 + slack, name


@pytest.mark.parametrize("problems", [5, 30])
def test_the_interval_covers_the_true_gain(problems):
    check_coverage(problems, trials=400, slack=0.03)


@pytest.mark.acceptance
@pytest.mark.parametrize("problems", [3, 5, 10, 30, 100])
def test_the_interval_covers_the_true_gain_in_a_long_simulation(problems):
    check_coverage(problems, trials=4000, slack=0.015)
