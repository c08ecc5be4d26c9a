"""Samples, real routers, and a stand-in for the Kubernetes Service in front of them."""

import contextlib
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from grpo_api.rewards import CODE_REWARDS, Reward
from grpo_trainer.data.cells import Row
from grpo_trainer.rewards.grader import Grader, GradingContext, Sample
from support.router import need_jail
from support.runs import write_rows

TOKEN = "token-of-the-reward-tests"
GRPO = [str(Path(sys.executable).with_name("grpo"))]
MINE = {"name": "custom", "function": "my_rewards:mine"}
ADD = "a, b = map(int, input().split())\nprint(a + b)"
SUMS = {"language": "python", "test_cases": [{"input": f"{a} 2\n", "output": f"{a + 2}\n"} for a in range(4)]}


def shared_data(name):
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the repository")
    return path


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def run_score(folder, rows, *options):
    if set(options) & set(CODE_REWARDS):
        need_jail()
    command = [*GRPO, "score", write_rows(folder / "rows.jsonl", rows), *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900, check=False)


def sample(completion, *, group=0, think_opened=False, tokens=0, **row):
    return Sample(
        [{"role": "user", "content": "Question"}], completion, [1] * tokens, Row(row), group, think_opened
    )


def fenced(code, language="python"):
    return f"```{language}\n{code}\n```"


def tagged(answer, thought="Let me see."):
    return f"<think>\n{thought}\n</think>\n<answer>\n{answer}\n</answer>"


def make_grader(rewards, **context):
    rewards = [Reward.model_validate({"name": item} if isinstance(item, str) else item) for item in rewards]
    defaults = {"max_completion_tokens": 100, "sandbox_token": TOKEN, "retry_seconds": 0.002}
    return Grader(rewards, GradingContext(**{**defaults, "max_wait_seconds": 30, **context}))


def grade(rewards, samples, **context):
    with make_grader(rewards, **context) as grader:
        return grader.settle(grader.grade(samples))


def values(reward, samples, **context):
    return [row[0] for row in grade([reward], samples, **context).values]


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 64


class RunningRouter:
    def __init__(self, *options):
        need_jail()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "grpo_sandbox", "--host", "127.0.0.1", "--port", "0", *options],
            env={**os.environ, "GRPO_SANDBOX_TOKEN": TOKEN},
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = self.process.stdout.readline().removeprefix("listening on ").strip()
        self.port = int(self.url.rpartition(":")[2])

    def close(self):
        self.process.terminate()
        self.process.communicate()


@contextlib.contextmanager
def closed_port():
    """An address that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def http_reply(status, body="", headers=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{headers}\r\n{body}".encode()


@contextlib.contextmanager
def service(choose):
    """Yields an address. `choose(request body)` gives the port of a router, or the bytes to answer with."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(self.rfile.readline, b"\r\n"))
            body = self.rfile.read(int((head.lower().partition(b"content-length:")[2].split() or [0])[0]))
            with lock:
                choice = choose(json.loads(body or "null"))
            with contextlib.suppress(ConnectionError):
                if isinstance(choice, bytes):
                    self.wfile.write(choice)
                else:
                    _forward(head + b"\r\n" + body, self.connection, choice)

    lock = threading.Lock()
    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _forward(request, client, port):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as router:
        router.sendall(request)
        while router in select.select([client, router], [], [], 60)[0] and (data := router.recv(1 << 16)):
            client.sendall(data)
