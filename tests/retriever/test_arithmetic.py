"""Against values worked out by hand."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from grpo_api.retrieval import Positions
from grpo_api.retriever import Feedback
from grpo_trainer.retriever import schedule, scores
from grpo_trainer.retriever.feedback import gold_payment
from grpo_trainer.retriever.positions import places, rotated
from grpo_trainer.retriever.scoring import Cosine, DotProduct
from grpo_trainer.retriever.values import lambda_returns, ranking_loss, sample, soft_value, value_loss
from retriever.runs import spec_of


def test_returns_stop_at_an_ending_and_bootstrap_from_the_very_next_state():
    # 5.2 = 2 + 0.8 * 4; 2.44 = 0.8 * (0.75 * 2 + 0.25 * 5.2) + 0.2; 0.5 = 0.8 * (0.75 * 0.5 + 0.25 * 1)
    returns = lambda_returns([0, 1, 0.2, 2], [0.5, None, 2, 4], gamma=0.8, lambda_=0.25)
    assert returns == pytest.approx([0.5, 1, 2.44, 5.2])


def test_soft_value_sums_each_head_over_its_own_best():
    logs = torch.tensor([[1.0, 7], [2, 1], [3, 2]]).log()
    assert soft_value(0.5 * logs, alpha=0.5, top_k=2) == pytest.approx(0.5 * math.log((2 + 3) * (7 + 2)))
    assert soft_value(0.5 * logs, alpha=0.5, top_k=5) == pytest.approx(0.5 * math.log(6 * 10))
    assert soft_value(torch.tensor([[90.0, 1], [2, 80]]), alpha=1e-12, top_k=5) == pytest.approx(170)


def test_picks_follow_the_softmax_over_the_best():
    q, random = 0.1 * torch.tensor([1.0, 6, 0.9, 3]).log(), np.random.default_rng(0)
    counts = Counter(sample(q, 0.1, 3, random) for _ in range(2000))
    assert [counts[index] / 2000 for index in range(4)] == pytest.approx([0.1, 0.6, 0, 0.3], abs=0.03)
    assert counts[2] == 0


def test_each_head_is_half_of_the_dot_product_and_predicts_half_of_the_return():
    state = torch.tensor([10.0, 20, 30, 40])
    found = DotProduct()(state, state, torch.tensor([[10.0, 5, -10, 10]]), [0])
    assert found.tolist() == [[2, 1]]
    assert value_loss(found, torch.tensor([1.0])).item() == (4 - 1) ** 2 / 2 + (2 - 1) ** 2 / 2


def test_the_query_lies_between_the_question_and_the_state_whatever_their_lengths():
    question, state = torch.tensor([9.0, 0, 0, 0]), torch.tensor([0, 0.1, 0, 0])
    passages = torch.tensor([[3.0, 4, 0, 0], [0, 0, 0, 7]])
    for mix, cosine in ((0.0, 0.6), (1.0, 0.8), (0.5, 1.4 / 2**0.5)):
        assert Cosine(mix)(question, state, passages, [5, 9]).flatten().tolist() == pytest.approx([cosine, 0])


def test_calibration_brings_cosines_to_the_size_of_a_reward():
    head, passages = Cosine(), torch.tensor([[0.8, 0.6, 0, 0], [0.6, 0.8, 0, 0]])
    head.calibrate([[0.8, 0.6]], reward=4)
    query = torch.tensor([1.0, 0, 0, 0])
    assert head(query, query, passages, [0, 0]).flatten().tolist() == pytest.approx([2, 0], abs=1e-5)
    head.calibrate([[0.8]], reward=1)  # with one passage there is no spread
    assert head(query, query, passages, [0, 0]).isfinite().all()


def test_the_ranking_loss_is_content_with_any_gold_passage():
    logits = torch.tensor([1.0, 6, 3]).log()
    assert ranking_loss(logits, torch.tensor([True, True, False])).item() == pytest.approx(-math.log(0.7))


def test_rate_and_temperature_follow_a_quarter_cosine():
    spec = spec_of(training={"learningRate": 1.5e-5, "warmupSteps": 1000, "maxSteps": 10000})
    shares = {1: 0.001, 500: 0.5, 1000: 1, 5500: 0.1 + 0.9 / 2**0.5, 7000: 0.55, 10000: 0.1}
    for done, share in shares.items():
        assert schedule.learning_rate(spec, done) == pytest.approx(1.5e-5 * share)
        assert schedule.temperature(spec, done) == pytest.approx(0.05 * share)
    assert (schedule.learning_rate(spec, 0), schedule.temperature(spec, 0)) == (0, 0.05)


@pytest.mark.parametrize(
    ("settings", "chosen", "expected"),
    [
        ({"scheme": "None"}, [2], [0] * 7),
        ({"scheme": "Absolute"}, [2], [0, 1, 2, 3, 4, 5, 6]),
        ({"scheme": "Relative"}, [], [0, 3, 6, 9, 12, 15, 18]),
        ({"scheme": "Relative"}, [2], [0, 18, 20, 24, 29, 33, 38]),
        ({"scheme": "Relative"}, [6, 0], [20, 23, 27, 30, 34, 38, 40]),
        ({"scheme": "Relative", "stride": 5}, [3], [0, 2, 4, 5, 6, 7, 9]),
        ({"scheme": "Random", "span": 7, "interpolation": 2}, [], [0, 0, 1, 1, 2, 2, 3]),
    ],
)
def test_places(settings, chosen, expected):
    assert places(Positions(**settings), 7, chosen, (0,)) == expected


@pytest.mark.parametrize("count", [1, 2, 5, 10])
def test_random_places_are_five_rising_runs_that_stay_through_an_episode(count):
    settings = Positions(scheme="Random", span=100_000)
    drawn = [places(settings, count, [], (seed,)) for seed in range(20)]
    for found in drawn:
        gaps = [later - earlier for earlier, later in pairwise([-1, *found, 100_000])]
        assert (len(found), min(gaps) >= 1, sum(gap > 1 for gap in gaps[1:-1])) == (
            count,
            True,
            min(4, count - 1),
        )
    assert len(set(map(tuple, drawn))) == 20
    assert places(settings, count, [0], (3,)) == drawn[3]


def test_each_half_turns_its_adjacent_pairs():
    cos, sin = math.cos, math.sin
    expected = [cos(3), sin(3), -sin(0.03), cos(0.03), -2 * sin(3), 2 * cos(3), cos(0.03), sin(0.03)]
    vector = [1.0, 0, 0, 1, 0, 2, 1, 0]
    still, turned = rotated(torch.tensor([vector, vector]), [0, 3]).tolist()
    assert (still, turned) == (vector, pytest.approx(expected))


@pytest.mark.parametrize(
    ("chosen", "plain", "penalised"),
    [([1], 0, 0), ([1, 4], 2, 2), ([1, 0, 2, 4], 2, 1.5), ([1, 4, 0], 0, 0), ([0, 2], 0, 0)],
)
def test_gold_pays_once(chosen, plain, penalised):
    paid = [
        gold_payment(Feedback(scale=2, penalize_extra_picks=on), frozenset({1, 4}), chosen) for on in (0, 1)
    ]
    assert paid == pytest.approx([plain, penalised], abs=1e-4)


@pytest.mark.parametrize(
    ("chosen", "em", "f1"), [([4, 1], 1, 1), ([1, 2], 0, 0.5), ([1, 2, 4], 1, 0.8), ([], 0, 0)]
)
def test_fact_scores(chosen, em, f1):
    assert (scores.fact_em(chosen, {1, 4}), scores.fact_f1(chosen, {1, 4})) == (em, f1)


@pytest.mark.parametrize(
    ("reply", "answers", "em", "f1"),
    [
        (" The  U.S. Navy!", ["US navy"], 1, 1),
        ("new new york", ["New York City"], 0, 2 / 3),
        ("Theatre", ["atre", "a theatre"], 1, 1),
        ("", ["The The"], 0, 0),
        ("the the", ["The The"], 1, 1),
    ],
)
def test_answer_scores(reply, answers, em, f1):
    assert (scores.answer_em(reply, answers), scores.answer_f1(reply, answers)) == pytest.approx((em, f1))
