"""The Sidecar engine, against a stand-in for vLLM's server."""

import pytest

from grpo_trainer.core.errors import RunFailure, SidecarError
from grpo_trainer.core.rollout import Request
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.runtime.stopping import Abandoned
from sampling.engines import Tokens, answers, engine_of, pump_until, sharp_model
from support.vllm_standin import REFUSED_SEED, StandIn

pytestmark = pytest.mark.slow

REQUESTS = [Request([5, 40 + 10 * seed], 0, seed, max_tokens=6) for seed in range(3)]
COUNTED = [list(range(41 + 10 * seed, 47 + 10 * seed)) for seed in range(3)]


@pytest.fixture
def loop():
    yield (loop := BackgroundLoop())
    loop.close()


@pytest.fixture
def server(loop):
    yield (server := loop.wait(StandIn().start()))
    loop.wait(server.stop())


@pytest.fixture
def start(server, tiny_model, tmp_path):
    engines = []

    def start(on_token=lambda: None, overlap=False, **spec):
        options = {"port": server.port, "weights_dir": tmp_path, **spec}
        rollout = {"engine": "Sidecar", "overlap": overlap}
        engines.append(engine_of(tiny_model, sharp_model(tiny_model), on_token, rollout=rollout, **options))
        engines[-1].sync(0)
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def test_each_batch_is_answered_by_the_weights_of_its_step(start):
    engine = start()
    for version in range(4):
        if version:
            engine.sync(version)
        found = [
            (each.completion_ids, each.policy_version, each.logprobs) for each in answers(engine, REQUESTS)
        ]
        assert found == [(ids, version, [-version - 1] * 6) for ids in COUNTED]


def test_answer_goes_on_from_its_tokens_when_weights_arrive_and_each_token_keeps_its_version(server, start):
    engine, server.hold_after = start(overlap=True), 2
    with engine.sampler(0) as sampler:
        future = sampler.submit(REQUESTS[0])
        for version, tokens in ((1, 2), (5, 4)):
            pump_until(sampler, lambda tokens=tokens: server.tokens == tokens)
            engine.sync(version)
        pump_until(sampler, future.done)
    rollout = future.result()
    assert (rollout.prompt_ids, rollout.completion_ids, rollout.is_cut) == ([5, 40], COUNTED[0], True)
    assert (rollout.policy_version, rollout.later_versions) == (0, ((2, 1), (4, 5)))
    assert rollout.logprobs == [-1, -1, -2, -2, -3, -3]
    assert len({body["seed"] for body in server.bodies}) == 3


def test_answer_under_a_grammar_ends_before_new_weights_are_loaded(server, start):
    engine = start(overlap=True, trainerArgs={"vllm_structured_outputs_regex": "a+"})
    server.token_seconds = 0.1
    with engine.sampler(0) as sampler:
        first = sampler.submit(REQUESTS[0])
        pump_until(sampler, lambda: server.tokens)
        engine.sync(1)
        second = sampler.submit(REQUESTS[1])
        pump_until(sampler, lambda: first.done() and second.done())
    assert (first.result().logprobs, second.result().logprobs) == ([-1] * 6, [-2] * 6)
    assert len(server.bodies) == 2


def test_request_that_fails_is_sent_again(server, start):
    engine, server.failures = start(), 1
    assert answers(engine, REQUESTS[:1])[0].completion_ids == COUNTED[0]


def test_long_completion_reports_its_tokens_and_is_ended_when_abandoned(server, start):
    engine, server.hold_after = start(Tokens(abandon_at=1)), 2
    with pytest.raises(Abandoned):
        answers(engine, REQUESTS[:1])
    with engine.sampler(0) as sampler:
        pump_until(sampler, lambda: not server.running)
    server.hold_after = None
    assert len(answers(engine, REQUESTS)) == 3


def test_options_reach_vllm_and_leave_the_seed_alone(server, start):
    options = {"generation_kwargs": {"min_tokens": 3, "seed": 9}, "vllm_structured_outputs_regex": "a+"}
    answers(start(trainerArgs=options), REQUESTS[1:2])
    (body,) = server.bodies
    assert (body["min_tokens"], body["seed"], body["structured_outputs"]) == (3, 1, {"regex": "a+"})


def test_refused_request_is_the_specs_fault(start):
    with pytest.raises(RunFailure, match="no such parameter"):
        answers(start(), [Request([5], 0, REFUSED_SEED)])


def test_no_answer_of_a_vllm_that_has_restarted_unnoticed_is_kept(server, start):
    engine = start()
    answers(engine, REQUESTS)
    server.forget()
    assert [each.logprobs for each in answers(engine, REQUESTS)] == [[-2] * 6] * 3


def test_sidecar_that_dies_under_a_batch_gets_the_weights_again_and_finishes_it(loop, server, start):
    engine, server.hold_after = start(), 2
    with engine.sampler(0) as sampler:
        futures = [sampler.submit(request) for request in REQUESTS]
        pump_until(sampler, lambda: server.running == 3)
        loop.wait(server.stop())
        server.hold_after = None
        loop.wait(server.start())
        pump_until(sampler, lambda: all(future.done() for future in futures))
    assert [(each.result().completion_ids, each.result().logprobs[0]) for each in futures] == [
        (ids, -2) for ids in COUNTED
    ]
    assert engine.take_metrics()["samplers/lost"] == 1


def test_sidecar_that_never_agrees_with_the_learner_is_the_specs_fault(server, start):
    server.is_wrong = True
    with pytest.raises(RunFailure, match=r"differ from the trainer's by 5 .* spec.rollout.sidecar.args"):
        answers(start(), REQUESTS)
    assert server.bodies == []


def test_only_sidecar_that_stops_taking_weights_ends_the_attempt_and_answers_nothing(server, start):
    engine = start()
    answers(engine, REQUESTS)
    server.is_wrong = True
    engine.sync(1)
    with pytest.raises(SidecarError, match="No sidecar takes the trainer's weights"):
        answers(engine, REQUESTS)
    assert len(server.bodies) == 3


@pytest.mark.parametrize(("served", "is_right"), [(-1.011, True), (-1.0, False)])
def test_update_that_vllm_has_lost_is_found_though_the_gap_is_within_the_limit(
    server, start, served, is_right
):
    learners = [-1.0]
    engine = start(scores=lambda model, ids: learners * (len(ids) - 1))
    answers(engine, REQUESTS)
    learners[0], server.prompt_logprob = -1.01, served
    engine.sync(1)
    if is_right:
        assert [each.policy_version for each in answers(engine, REQUESTS)] == [1] * 3
    else:
        with pytest.raises(SidecarError, match="still those of step 0"):
            answers(engine, REQUESTS)


def test_vllm_that_makes_no_token_is_reported_as_lost(server, start, monkeypatch, caplog):
    monkeypatch.setattr("grpo_trainer.sampling.server.keeper._STUCK_SECONDS", 1)
    engine, server.hold_after = start(), 2
    with engine.sampler(0) as sampler:
        sampler.submit(REQUESTS[0])
        pump_until(sampler, lambda: "is lost: vLLM has made no token" in caplog.text)


def test_learner_does_not_wait_for_an_answer_that_cannot_be_interrupted(server, start):
    engine, server.hold_after = start(overlap=True, trainerArgs={"vllm_structured_outputs_regex": "a+"}), 2
    with engine.sampler(0) as sampler:
        future = sampler.submit(REQUESTS[0])
        pump_until(sampler, lambda: server.tokens == 2)
        for version in (1, 2, 3):
            engine.sync(version)
            sampler.pump()
        assert (future.done(), len(server.loads)) == (False, 1)


def test_sidecar_that_hangs_in_a_load_is_given_up_and_no_fault_of_the_spec(server, start, monkeypatch):
    monkeypatch.setattr("grpo_trainer.sampling.server.keeper._LOAD_SECONDS", 1)
    answers(engine := start(), REQUESTS)
    server.load_seconds = 600
    engine.sync(1)
    with pytest.raises(SidecarError, match="hangs while it loads"):
        answers(engine, REQUESTS)
