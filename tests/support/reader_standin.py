"""An OpenAI-compatible chat endpoint. It names the city of the example's questions, if the passages allow."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "key-of-the-reader"


@dataclass
class Endpoint:
    url: str = ""
    key: str | None = None
    script: list = field(default_factory=list)
    """A status and a body for each of the next requests. No status drops the connection."""
    respond: Callable | None = None
    """Gives a status and a body for a request, in place of the reader's."""
    hangs_on: Callable = lambda request: False
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/json"})
    is_down: bool = False
    seconds: float = 0
    requests: list = field(default_factory=list)
    open: int = 0
    most_open: int = 0


def completion(content, finish_reason="stop"):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
    }
    return json.dumps({"object": "chat.completion", "choices": [choice]})


def _answer(prompt):
    person = re.search(r"employer of (\w+)", prompt)
    firm = person and re.search(rf"{person[1]} works at (\w+)", prompt)
    city = firm and re.search(rf"{firm[1]} is based in (\w+)", prompt)
    return f"The {city[1].upper()}." if city else "No idea"


@contextmanager
def running_reader(host="127.0.0.1", **settings):
    endpoint, lock, ended = Endpoint(**settings), threading.Lock(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                endpoint.requests.append(request | {"authorization": self.headers["Authorization"]})
                endpoint.open += 1
                endpoint.most_open = max(endpoint.most_open, endpoint.open)
                status, body = endpoint.script.pop(0) if endpoint.script else self._reply(request)
            ended.wait(None if endpoint.hangs_on(request) else endpoint.seconds)
            with lock:
                endpoint.open -= 1
            if status:
                self.send_response(status)
                for name, value in endpoint.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body.encode())

        def _reply(self, request):
            if endpoint.is_down or self.path != "/v1/chat/completions":
                return 503 if endpoint.is_down else 404, "{}"
            if endpoint.key and (given := self.headers["Authorization"]) != f"Bearer {endpoint.key}":
                return 401, json.dumps({"error": {"message": f"Incorrect key: {given}"}})
            if endpoint.respond:
                return endpoint.respond(request)
            return 200, completion(_answer(request["messages"][-1]["content"]))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):
            """A client that has given up."""

    with Server((host, 0), Handler) as server:
        endpoint.url = f"http://{host}:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield endpoint
        finally:
            ended.set()
            server.shutdown()
