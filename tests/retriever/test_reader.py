import os
import signal
import threading

import pytest

from grpo_api.errors import Outage
from grpo_api.reader import Reader
from grpo_trainer.core.errors import RunFailure, Terminated
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.retriever.streams import Cursor, Streams
from grpo_trainer.retriever.survey import training_questions
from grpo_trainer.runtime.failures import describe
from retriever.runs import ROWS, spec_of, train_here
from support.local import distance, eventually, metrics_of
from support.reader_standin import KEY, completion, running_reader
from support.runs import rows_file

ASKED = ("In which city is the employer of Ada?", ["Ada works at Ember.", "Ember is based in Riga."])


@pytest.fixture
def endpoint():
    with running_reader() as running:
        yield running


def client(endpoint, key=None, **settings):
    return ReaderClient(Reader(**{"model": "m", "url": endpoint.url} | settings), key=key)


def test_replies_keep_their_order_and_requests_their_bound(endpoint):
    endpoint.seconds = 0.05
    replies = client(endpoint, max_concurrent=3).answer([ASKED, (ASKED[0], [])] * 5)
    assert (replies, endpoint.most_open) == (["The RIGA.", "No idea"] * 5, 3)


@pytest.mark.parametrize(
    "trouble", [(503, ""), (429, ""), (None, ""), (200, "<html>"), (200, completion("Ri", "abort"))]
)
def test_an_outage_is_waited_out_or_raised_and_is_never_an_answer(endpoint, trouble):
    endpoint.script = [trouble]
    assert client(endpoint).answer([ASKED]) == ["The RIGA."]
    endpoint.script = [trouble]
    with pytest.raises(Outage, match="is down") as caught:
        client(endpoint, retry_seconds=0).answer([ASKED] * 3)
    assert (describe(caught.value, 0).reason, describe(caught.value, 0).is_retryable) == ("Outage", True)


@pytest.mark.parametrize(
    ("reply", "answer", "events"),
    [
        ((200, completion("<think>Oslo?</think> Riga")), "Riga", {}),
        ((200, completion("<think>Riga", "length")), "", {"truncated": 1}),
        ((200, completion(None, "length")), "", {"truncated": 1}),
        ((400, "This model's maximum context length is 8 tokens."), "", {"prompts_too_long": 1}),
    ],
)
def test_what_the_model_cannot_answer_is_counted(endpoint, reply, answer, events):
    endpoint.script, asking = [reply], client(endpoint)
    assert (asking.answer([ASKED]), asking.events) == ([answer], events)


def test_the_key_is_sent_only_if_the_spec_asks_and_is_never_repeated(endpoint):
    client(endpoint, KEY).answer([ASKED])
    client(endpoint, f"{KEY}\n", secret_name="s").answer([ASKED])
    assert [request["authorization"] for request in endpoint.requests] == [None, f"Bearer {KEY}"]
    for status in (401, 404):
        endpoint.script = [(status, f"no such thing for {KEY}")]
        with pytest.raises(RunFailure, match=f"status {status}") as caught:
            client(endpoint, KEY, secret_name="s").answer([ASKED])
        assert KEY not in str(caught.value)
    with pytest.raises(RunFailure, match="READER_API_KEY is not set"):
        client(endpoint, secret_name="s")


def test_a_faultless_reader_teaches_what_the_gold_does_through_an_outage(tmp_path, tiny_encoder, endpoint):
    spec = {"retrieval": {"picks": 4}, "algorithm": {"rankingWeight": 0}}  # which reads the gold itself
    by_reader = spec | {"feedback": {"source": "Reader"}, "reader": {"model": "m", "url": endpoint.url}}
    endpoint.is_down = True

    def stop_while_it_waits():
        eventually(lambda: endpoint.requests, pause=0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_while_it_waits).start()
    with pytest.raises(Terminated, match="after step 0"):
        train_here(tmp_path / "read", tiny_encoder, **by_reader)
    endpoint.is_down, endpoint.script = False, [(500, "")] * 5
    read = train_here(tmp_path / "read", tiny_encoder, attempt=2, **by_reader)
    rows = metrics_of(tmp_path / "read")
    assert (rows[0]["grading/retries"], max(row["reward"] for row in rows) > 0) == (5, True)
    assert distance(read, train_here(tmp_path / "gold", tiny_encoder, **spec)) == 0


def test_a_reader_that_never_pays_does_not_push_the_best_passages_down(tmp_path, tiny_encoder, endpoint):
    rows = rows_file(tmp_path, [row | {"answer": "Atlantis"} for row in ROWS[:8]])
    by_reader = {"feedback": {"source": "Reader"}, "reader": {"model": "m", "url": endpoint.url}}
    train_here(tmp_path / "run", tiny_encoder, dataset={"path": rows}, **by_reader)
    assert {(row["reward"], row["grad_norm"]) for row in metrics_of(tmp_path / "run")} == {(0, 0)}


def test_with_a_reader_only_the_picks_of_a_paid_episode_count_as_gold():
    spec = spec_of(
        retrieval={"picks": 4}, feedback={"source": "Reader", "stopWhenPaid": False}, reader={"model": "m"}
    )

    def gold_of(paying):
        pay = lambda picked: [float(paying in state.chosen) for _, state in picked]  # noqa: E731
        streams = Streams(spec, training_questions(spec), pay, 0)
        (played,), _ = streams.play([Cursor()], 4, lambda states, _: [s.available[-1] for s in states])
        return [each.gold for each in played]

    assert (gold_of(4), gold_of(0)) == ([{5, 4}] * 4, [set()] * 4)
