"""The Sidecar engine, against a stand-in for vLLM's server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_trainer.core.errors import RunFailure, SidecarError
from grpo_trainer.core.rollout import Request
from grpo_trainer.runtime.stopping import Abandoned
from sampling.engines import Tokens, answers, engine_of, sharp_model

ENDLESS, REFUSED = 1000, 1001
REQUESTS = [Request([5, 6], 0, seed) for seed in range(3)]


class Handler(BaseHTTPRequestHandler):
    """Completes a prompt with its seed."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if self.path == "/metrics":
            self.server.tokens += 1
            self.reply(f"vllm:generation_tokens_total {self.server.tokens}")
        else:
            self.reply({"weight_version": self.server.version})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        server.version = body.get("new_version", server.version)
        if self.path != "/v1/completions":
            self.reply({"success": True})
            return
        server.bodies.append(body)
        if server.to_drop:
            server.to_drop -= 1
            self.close_connection = True
        elif body["seed"] == ENDLESS:
            self.rfile.read(1)
            self.close_connection = True
            server.hung_up.set()
        elif body["seed"] == REFUSED:
            self.reply("no such parameter", 400)
        else:
            choice = {"token_ids": [body["seed"]], "logprobs": {"token_logprobs": [-1.0]}}
            self.reply({"choices": [choice | {"finish_reason": "stop"}]})


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            connections=0, tokens=0, to_drop=0, version="", bodies=[], hung_up=threading.Event()
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(server, tiny_model, tmp_path):
    def start(on_token=lambda: None, overlap=False, **spec):
        options = {"port": server.server_port, "weights_dir": tmp_path, **spec}
        rollout = {"engine": "Sidecar", "overlap": overlap}
        engine = engine_of(tiny_model, sharp_model(tiny_model), on_token, rollout=rollout, **options)
        engine.sync(0)
        return engine

    return start


def test_batches_share_their_connections_from_any_thread(server, start):
    engine, ended = start(overlap=True), []
    for version in range(1, 6):
        engine.sync(version)
        with ThreadPoolExecutor(1) as background:
            rollouts = background.submit(answers, engine, REQUESTS, version, ended.append).result()
        assert [(each.completion_ids, each.policy_version) for each in rollouts] == [
            ([seed], version) for seed in range(3)
        ]
        assert len(ended) == 3 * version
    assert server.connections <= 6


def test_request_is_sent_once_more_if_its_connection_was_closed(server, start):
    engine, server.to_drop = start(), 1
    assert answers(engine, REQUESTS[:1])[0].completion_ids == [0]
    server.to_drop = 5
    with pytest.raises(SidecarError, match="did not answer /v1/completions"):
        answers(engine, REQUESTS[:1])
    assert len(server.bodies) == 4


def test_long_completion_reports_its_tokens_and_is_ended_when_abandoned(server, start):
    engine = start(Tokens(abandon_at=1))
    with pytest.raises(Abandoned):
        answers(engine, [Request([5], 0, ENDLESS)])
    assert server.hung_up.wait(10)
    assert len(answers(engine, REQUESTS)) == 3


def test_options_reach_vllm_and_leave_the_seed_alone(server, start):
    options = {"generation_kwargs": {"min_tokens": 3, "seed": 9}, "vllm_structured_outputs_regex": "a+"}
    answers(start(trainerArgs=options), REQUESTS[1:2])
    (body,) = server.bodies
    assert (body["min_tokens"], body["seed"], body["structured_outputs"]) == (3, 1, {"regex": "a+"})


def test_refused_request_is_the_specs_fault(start):
    with pytest.raises(RunFailure, match="no such parameter"):
        answers(start(), [Request([5], 0, REFUSED)])


def test_vllm_that_restarts_during_a_batch_is_noticed(server, start):
    with pytest.raises(SidecarError, match="it has restarted"):
        answers(start(), REQUESTS, on_done=lambda _: setattr(server, "version", "default"))
