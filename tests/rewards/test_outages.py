"""Our fault never scores 0: retry, then leave the group, and past a threshold wait."""

import contextlib
import itertools
import json

import pytest

from grpo_api.rewards import Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.grader import Grader, GradingContext
from rewards.harness import (
    ADD,
    SUMS,
    RunningRouter,
    closed_port,
    fenced,
    grade,
    http_reply,
    sample,
    service,
    tagged,
)

RECIPE = ["binary_code", "code_format"]
DROP = b""


def completion(code):
    return sample(tagged(fenced(code)), verification_info=SUMS)


def right_and_wrong(pairs):
    return [completion(f"{code}  # {number}") for number in range(pairs) for code in (ADD, "print(2)")]


def has_poison(request):
    return any("poison" in program["source"] for program in request["programs"])


def test_a_completion_that_cannot_be_run_loses_its_other_rewards_too():
    samples = [*right_and_wrong(1), sample(tagged("No idea."), verification_info=SUMS)]
    with closed_port() as url:
        scores = grade(RECIPE, samples, sandbox_url=url, max_outage_share=1)
    assert scores.values == [[None, None], [None, None], [0, 0]]
    assert scores.counts["outages"] == 2


def test_the_step_waits_while_the_router_is_down_and_says_why(router):
    reports = []
    with service(lambda _: router.port if len(reports) >= 3 else DROP) as url:
        scores = grade(RECIPE, right_and_wrong(1), sandbox_url=url, on_wait=reports.append)
    assert scores.values == [[1, 1], [0, 1]]
    assert f"router at {url} has not graded 2 programs: the connection was lost" in reports[0]
    assert [report is None for report in reports] == [False, False, False, True]


def test_calls_that_make_up_a_share_bear_its_outages_between_them():
    with closed_port() as url:
        context = GradingContext(100, url, max_wait_seconds=0, retry_seconds=0)
        with Grader([Reward(name="binary_code")], context) as grader:
            for _ in range(2):
                assert [each.leaves_group for each in grader.grade(right_and_wrong(1), part_of=40)] == [
                    True
                ] * 2
            with pytest.raises(RewardError, match="Gave up waiting"):
                grader.grade(right_and_wrong(1), part_of=40)


def test_waiting_may_have_a_limit():
    reports = []
    with closed_port() as url, pytest.raises(RewardError, match=r"no connection could be made.*Gave up"):
        grade(RECIPE, right_and_wrong(1), sandbox_url=url, max_wait_seconds=0.1, on_wait=reports.append)
    assert reports[0] is not None
    assert reports[-1] is None


@pytest.mark.parametrize(
    "fault",
    [
        DROP,
        http_reply(502, "Bad gateway"),
        http_reply(503, '{"message": "draining"}', "Retry-After: 0\r\n"),
        http_reply(413),
        http_reply(200, '\n\n{"grades": [{"resu'),
        http_reply(200, '{"grades": []}'),
        http_reply(200, json.dumps({"grades": [{"results": []}] * 2})),
        http_reply(200, json.dumps({"grades": [{"failure": {"reason": "Outage", "message": "E2B"}}] * 2})),
    ],
)
def test_a_passing_fault_changes_no_reward(router, fault):
    replies = itertools.chain([fault] * 3, itertools.repeat(router.port))
    reports = []
    with service(lambda _: next(replies)) as url:
        scores = grade(RECIPE, right_and_wrong(1), sandbox_url=url, on_wait=reports.append)
    assert (scores.values, reports) == ([[1, 1], [0, 1]], [])


def test_a_full_queue_is_not_an_outage(router):
    replies = itertools.chain([http_reply(429, "", "Retry-After: 0\r\n")] * 8, itertools.repeat(router.port))
    with service(lambda _: next(replies)) as url:
        scores = grade(RECIPE, right_and_wrong(1), sandbox_url=url, max_outage_share=1)
    assert scores.values == [[1, 1], [0, 1]]


@pytest.mark.parametrize(("pairs", "waits"), [(8, False), (1, True)])
def test_a_program_that_breaks_the_router_costs_only_itself_and_no_endless_wait(router, pairs, waits):
    reports = []
    samples = [completion("poison"), *right_and_wrong(pairs)]
    with service(lambda request: DROP if has_poison(request) else router.port) as url:
        scores = grade(RECIPE, samples, sandbox_url=url, on_wait=reports.append)
    assert scores.values == [[None, None], *[[1, 1], [0, 1]] * pairs]
    assert bool(reports) == waits


def test_length_ignores_a_completion_that_left_the_group():
    texts = ["7", "7".rjust(11), fenced(ADD) + "7".rjust(500)]
    samples = [sample(text, solution=7, verification_info=SUMS) for text in texts]
    with closed_port() as url:
        scores = grade(["length", "code"], samples, sandbox_url=url, max_outage_share=1)
    assert scores.values == [[0.5, 0], [-0.5, 0], [None, None]]


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_losing_one_of_two_replicas_mid_step_changes_no_reward(router, how):
    with contextlib.closing(RunningRouter()) as doomed:
        ports = itertools.cycle([router.port, doomed.port])
        slow = [completion(f"import time; time.sleep(0.01)\n{ADD}  # {how} {n}") for n in range(16)]
        # The Service goes on choosing the lost replica, and the first reply finds the other one at work.
        with service(lambda _: next(ports)) as url:
            samples = right_and_wrong(8) + slow + right_and_wrong(16)[16:] + slow
            scores = grade(RECIPE, samples, sandbox_url=url, on_progress=getattr(doomed.process, how))
    assert scores.values == ([[1, 1], [0, 1]] * 8 + [[1, 1]] * 16) * 2


def test_a_wrong_token_or_address_ends_the_run(router):
    with pytest.raises(RewardError, match="refused the token"):
        grade(
            RECIPE, right_and_wrong(1), sandbox_url=router.url.removeprefix("http://"), sandbox_token="wrong"
        )
    with pytest.raises(RewardError, match="is not a sandbox router's address"):
        grade(RECIPE, right_and_wrong(1), sandbox_url="ftp://127.0.0.1")
    with pytest.raises(RewardError, match="no sandbox router was given"):
        grade(RECIPE, right_and_wrong(1))
