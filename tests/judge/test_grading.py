"""The reward `judge` in the grader, against an endpoint on loopback."""

import asyncio
import contextlib
import itertools

import openai
import pytest

from grpo_api.errors import Outage
from grpo_api.service_keys import KeyName, KeyRef
from grpo_trainer.core.errors import RewardError
from grpo_trainer.hosted import Busy, ChatEndpoint
from grpo_trainer.rewards.mishaps import FailureWatch
from rewards.harness import closed_port, grade, make_grader, sample, values
from support.judge_standin import (
    KEY,
    MINE,
    MODEL,
    fair,
    is_tricky,
    judge_at,
    label_of,
    quoted,
    refuses,
    running_judge,
    says,
    tricked,
)

RIGHT, WRONG, TRICK = sample("Paris"), sample("Rome"), sample("Paris TRICK")


def happened(scores):
    return {name: count for name, count in scores.counts.items() if count and not name.endswith("_tokens")}


def test_replies_get_a_tenth_of_their_score_and_tokens_are_counted():
    with running_judge(key=KEY) as endpoint:
        reward = judge_at(endpoint.url, secretName="mine")
        scores = grade(
            [reward, "format"], [RIGHT, WRONG], service_keys={MINE: KEY, KeyRef("mine", KeyName.MCP): "no"}
        )
    assert scores.values == [[1, 0], [0.2, 0]]
    assert (scores.counts["judge_prompt_tokens"], scores.counts["judge_completion_tokens"]) == (200, 14)
    assert happened(scores) == {}


def test_request_is_what_openais_client_sends_and_that_client_reads_the_stand_in():
    with running_judge(key=KEY) as endpoint:
        reward = judge_at(endpoint.url, secretName="mine", requestArgs={"reasoning_effort": "low"})
        assert values(reward, [RIGHT], service_keys={MINE: KEY}) == [1]
        (ours,) = endpoint.requests
        with openai.OpenAI(base_url=endpoint.url, api_key=KEY, _strict_response_validation=True) as client:
            settings = {"temperature": 0, "max_completion_tokens": 4096, "reasoning_effort": "low"}
            theirs = client.chat.completions.create(model=MODEL, messages=ours["messages"], **settings)
            with pytest.raises(openai.NotFoundError):
                client.chat.completions.create(model="other", messages=ours["messages"])
    assert endpoint.requests[1] == ours
    assert theirs.choices[0].message.content.endswith(f"{label_of(ours)}: 10")


def test_reference_is_shown_and_a_row_without_one_gets_no_value():
    rows = [
        sample("Rome", gold="Rome"),
        sample("0", gold=0),
        sample("Paris", gold=["A"]),
        sample("A", gold=" "),
    ]
    with running_judge() as endpoint:
        scores = grade([judge_at(endpoint.url, column="gold")], rows)
    assert (scores.values, happened(scores)) == ([[1], [1], [0.2], [None]], {"unreadable_gold": 1})
    assert {quoted(each, "REFERENCE ANSWER") for each in endpoint.requests} == {"Rome", "0", '["A"]'}


@pytest.mark.parametrize(
    ("completion", "is_opened", "shown"),
    [
        ("<think>Paris?</think> Rome", False, "Rome"),
        ("Paris?</think>Rome", True, "Rome"),
        ("Rude.</think>Kind.<think>Rude.", False, "Rude.&lt;/think>Kind.&lt;think>Rude."),
        ("[THINK]Paris?[/THINK]Rome", False, "Rome"),
        ("[THINK]Paris, I think", False, None),
        ("Paris, I think", True, None),
        (" ", False, None),
    ],
)
def test_judge_sees_all_but_the_thinking_at_the_start(completion, is_opened, shown):
    with running_judge() as endpoint:
        found = values(judge_at(endpoint.url), [sample(completion, think_opened=is_opened)])
    assert [quoted(each, "REPLY") for each in endpoint.requests] == ([shown] if shown else [])
    assert found == [0.2 if shown else 0]


@pytest.mark.parametrize(
    "answer",
    [
        lambda label: says(f"<think>{label}: 10</think>{label}: 4"),
        lambda label: says(f"{label}: 4", reasoning_content=f"{label}: 10"),
        lambda label: says([{"type": "thinking", "thinking": []}, {"type": "text", "text": f"{label}: 4"}]),
    ],
)
def test_reasoning_of_the_judge_is_no_verdict(answer):
    with running_judge(lambda request: answer(label_of(request))) as endpoint:
        assert values(judge_at(endpoint.url), [RIGHT]) == [0.4]


def test_our_temperature_is_dropped_for_a_model_that_takes_none_but_the_users_is_not():
    def respond(request):
        message = "Unsupported value: 'temperature' does not support 0 with this model."
        return refuses(400, message) if "temperature" in request else fair(request)

    with running_judge(respond) as endpoint:
        assert values(judge_at(endpoint.url, requestArgs={"max_tokens": 9}), [RIGHT, WRONG]) == [1, 0.2]
        assert not any("max_completion_tokens" in each for each in endpoint.requests)
        with pytest.raises(RewardError, match=r"requestArgs. It said: .*Unsupported value"):
            values(judge_at(endpoint.url, requestArgs={"temperature": 0.5}), [RIGHT])


@pytest.mark.parametrize(("weight", "worst"), [(1, 0), (-1, 1)])
@pytest.mark.parametrize(
    ("respond", "event"),
    [
        (lambda request: says(request["messages"][-1]["content"]), "judge_unreadable"),
        (lambda request: says(None, refusal="I cannot help with that."), "judge_unreadable"),
        (lambda request: says(f"{label_of(request)}: 1", "length"), "judge_unreadable"),
        (lambda request: says(None, reasoning_content=f"{label_of(request)}: 5"), "judge_unreadable"),
        (lambda request: says(f"{label_of(request)}: 5", "content_filter"), "judge_rejections"),
        (lambda request: refuses(400, "This model's maximum context length is 8192."), "judge_rejections"),
        (lambda request: refuses(400, "Words that no list foresees."), "judge_rejections"),
        (lambda request: (403, "<html>Blocked by a firewall</html>"), "judge_rejections"),
        (lambda request: refuses(429, "Request too large for the model."), "judge_rejections"),
        (lambda request: (504, "<html>Gateway Time-out</html>"), "judge_timeouts"),
    ],
)
def test_reply_that_keeps_the_judge_from_a_verdict_gets_the_worst_value(respond, event, weight, worst):
    with running_judge(tricked(respond)) as endpoint:
        scores = grade([judge_at(endpoint.url, weight=weight)], [TRICK, WRONG])
    assert scores.values == [[worst], [0.2]]
    assert happened(scores).keys() - {"judge_retries"} == {event}


@pytest.mark.slow
def test_reply_on_which_alone_the_judge_never_ends_gets_the_worst_value():
    with running_judge(hangs_on=is_tricky) as endpoint:
        scores = grade([judge_at(endpoint.url, timeoutSeconds=0.5)], [TRICK, WRONG])
    assert (scores.values, scores.counts["judge_timeouts"]) == ([[0], [0.2]], 1)


@pytest.mark.parametrize(
    "failure", [(500, ""), (None, ""), (200, "<html>"), (404, ""), says("", "abort"), says("", None)]
)
def test_reply_on_which_alone_the_endpoint_breaks_leaves_its_group(failure):
    with running_judge(tricked(lambda _: failure)) as endpoint:
        scores = grade([judge_at(endpoint.url), "format"], [TRICK, WRONG], retry_seconds=0.0005)
    assert (scores.values, scores.counts["outages"]) == ([[None, None], [0.2, 0]], 1)


@pytest.mark.parametrize("failure", [(503, ""), (None, ""), refuses(429, "Rate limit reached."), "hang"])
def test_grading_waits_out_an_outage_and_says_why(failure):
    reasons, beats = [], itertools.count()
    with running_judge(
        lambda request: fair(request) if reasons or failure == "hang" else failure,
        hangs_on=lambda _: failure == "hang" and not reasons,
    ) as endpoint:
        reward = judge_at(endpoint.url, timeoutSeconds=0.3 if failure == "hang" else 60)
        context = {"on_wait": reasons.append, "on_progress": lambda: next(beats), "retry_seconds": 0.0002}
        scores = grade([reward], [RIGHT, WRONG], **context)
    assert (scores.values, happened(scores).keys()) == ([[1], [0.2]], {"judge_retries"})
    assert (f"{endpoint.url} is down" in reasons[0], reasons[-1]) == (True, None)
    assert next(beats) > 2, "the heart beats between verdicts too"


def test_reply_that_brings_the_endpoint_down_is_given_up():
    down = []

    def respond(request):
        if down:
            return down.pop()
        if is_tricky(request):
            down.extend([(503, "")] * 5)
            return 500, ""
        return fair(request)

    with running_judge(respond) as endpoint:
        scores = grade([judge_at(endpoint.url, maxConcurrent=1)], [TRICK, WRONG], retry_seconds=0.0001)
    assert (scores.values, scores.counts["outages"]) == ([[None], [0.2]], 1)


def test_endpoint_that_has_worked_may_refuse_for_a_while_but_not_for_good():
    with running_judge() as endpoint:
        with make_grader([judge_at(endpoint.url)], retry_seconds=0.05) as it:
            it.grade([WRONG])
            endpoint.script += [(404, "")] * 2
            assert it.settle(it.grade([RIGHT])).values == [[1]]
        with make_grader([judge_at(endpoint.url)], retry_seconds=0.0005) as it:
            it.grade([WRONG])
            endpoint.respond = lambda _: (404, "")
            with pytest.raises(RewardError, match="status 404"):
                it.grade([RIGHT])


def test_rejection_that_does_not_repeat_costs_the_reply_nothing():
    with running_judge(script=[refuses(400, "Try again.")]) as endpoint:
        assert values(judge_at(endpoint.url), [RIGHT]) == [1]


def test_outage_past_the_limit_gives_no_value_at_all():
    with closed_port() as url, pytest.raises(Outage, match=r"is down: the connection failed.*Gave up"):
        values(judge_at(url), [RIGHT], max_wait_seconds=0)


def test_pause_that_a_busy_endpoint_asks_for_is_read():
    async def ask(url):
        async with contextlib.aclosing(ChatEndpoint(url, "", 60)) as endpoint:
            await endpoint.complete({})

    with running_judge(script=[(429, "")], headers={"Retry-After": "17"}) as endpoint:
        with pytest.raises(Busy) as caught:
            asyncio.run(ask(endpoint.url))
        assert caught.value.seconds == 17


@pytest.mark.parametrize(
    ("fields", "key", "respond", "said"),
    [
        ({}, "a-stale-key", fair, "status 401. Put a key .* in JUDGE_API_KEY of the Secret mine"),
        ({"secretName": None}, KEY, fair, "status 401. It got no key. Set the reward's secretName"),
        ({}, "", fair, "key is not set.*Secret mine under JUDGE_API_KEY"),
        ({"model": "typo"}, KEY, fair, r"status 404. Check the reward's model \(typo\).*does not exist"),
        ({}, KEY, lambda _: refuses(400, f"No such model for {KEY}"), r"No such model for \*\*\*"),
        ({}, KEY, lambda _: refuses(429, "Pay up.", "insufficient_quota"), "the account's credit"),
        ({"url": "http://127.0.0.1:port/v1"}, KEY, fair, "url is not an address"),
    ],
)
def test_settings_that_the_endpoint_refuses_end_grading_and_no_message_has_the_key(
    fields, key, respond, said
):
    with running_judge(respond, key=KEY) as endpoint:
        reward = judge_at(endpoint.url, secretName="mine") | fields
        with pytest.raises(RewardError, match=said) as caught:
            values(reward, [RIGHT, WRONG], service_keys={MINE: key})
    assert not (key and key in str(caught.value))


def test_requests_are_bounded_over_all_calls_and_early_marks_are_not_asked_again():
    with (
        running_judge(seconds=0.01) as endpoint,
        make_grader([judge_at(endpoint.url, maxConcurrent=3)]) as it,
    ):
        early, samples = it.begin(), [RIGHT, WRONG] * 10
        for at, each in enumerate(samples[:15]):
            early.add(at, each)
        assert it.settle(it.grade(samples, early=early)).values == [[1], [0.2]] * 10
    assert (len(endpoint.requests), endpoint.most_open <= 3) == (20, True)


def test_judge_that_hardly_ever_gives_a_verdict_ends_the_run():
    watch = FailureWatch(batches_of_run=1)
    with (
        running_judge(lambda _: says("Hm", "length")) as endpoint,
        make_grader([judge_at(endpoint.url)]) as it,
    ):
        it.grade([RIGHT, WRONG])
        with pytest.raises(RewardError, match=r"ran out of tokens. Raise its maxCompletionTokens\.$"):
            watch.note_batch(it.take_tallies())
