"""A loopback stand-in for E2B's API and its code interpreter, for the real SDK to talk to.

Each sandbox is a Python process that runs cells and cannot import this project. A test makes the next
calls of one kind fail by adding to `faults`.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

API_KEY = "e2b_key_of_the_tests"
TEMPLATE = "code-interpreter-v1"
MEMORY_MIB = 256
"""What a sandbox sees as its memory. It is small, so that a test can fill it quickly."""

_TRAFFIC_TOKEN = "traffic"

_KERNEL = """
import contextlib, io, json, os, sys
real = os.sysconf
os.sysconf = lambda name: int(sys.argv[1]) // real("SC_PAGE_SIZE") if name == "SC_PHYS_PAGES" else real(name)
namespace = {}
for line in sys.stdin:
    events = []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(json.loads(line), namespace)
        except Exception as error:
            events.append(dict(type="error", name=type(error).__name__, value=str(error), traceback=""))
    text = printed.getvalue()
    halves = (text[: len(text) // 2], text[len(text) // 2 :])
    chunks = [dict(type="stdout", text=half, timestamp=0) for half in halves]
    print(json.dumps(chunks + events), flush=True)
"""


class _Sandbox:
    def __init__(self, request):
        self.request = request
        self._folder = tempfile.TemporaryDirectory()
        self._kernel = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KERNEL, str(MEMORY_MIB << 20)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"TMPDIR": self._folder.name},
            text=True,
        )

    def execute(self, code):
        """The events of the cell, or None if the sandbox was killed."""
        with contextlib.suppress(OSError, ValueError):
            print(json.dumps(code), file=self._kernel.stdin, flush=True)
            return json.loads(self._kernel.stdout.readline())
        return None

    def kill(self):
        self._kernel.kill()
        self._kernel.wait()
        with contextlib.suppress(OSError):
            self._folder.cleanup()


class E2BStandIn(ThreadingHTTPServer):
    """A fault is an HTTP status, or one of these.

    - create: `lost` makes the sandbox and drops the connection; `slow` answers when `release` is set.
    - execute: `empty` and `cut` end the stream early, after the cell has run.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": API_KEY}
        self.faults = defaultdict(list)
        self.release = threading.Event()
        self.alive = {}
        self.creations = []
        self.cells = []
        self.prolongations = []
        self.most_alive = 0

    def fault(self, call):
        return self.faults[call].pop(0) if self.faults[call] else None


class _Handler(BaseHTTPRequestHandler):
    server: E2BStandIn
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _reply(self, status, body=None):
        if status >= 400:
            body = {"code": status, "message": "refused by the stand-in"}
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _has_key(self):
        if not (valid := self.headers["X-API-Key"] == API_KEY):
            self._reply(401)
        return valid

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/timeout"):
            if self._has_key():
                self._prolong(self.path.split("/")[-2], body["timeout"])
        elif self.path != "/execute":
            if self._has_key():
                self._create(body)
        elif self.headers["E2B-Traffic-Access-Token"] == _TRAFFIC_TOKEN:
            self._execute(body["code"])
        else:
            self._reply(403)

    def _create(self, body):
        self.server.creations.append((time.monotonic(), body))
        if isinstance(fault := self.server.fault("create"), int):
            self._reply(fault)
            return
        if body["templateID"] != TEMPLATE:
            self._reply(404)
            return
        name = uuid.uuid4().hex
        self.server.alive[name] = _Sandbox(body)
        self.server.most_alive = max(self.server.most_alive, len(self.server.alive))
        if fault == "lost":
            self.close_connection = True
            return
        if fault == "slow":
            self.server.release.wait(30)
        tokens = {"envdAccessToken": "access", "trafficAccessToken": _TRAFFIC_TOKEN}
        self._reply(201, {**_description(name, body), **tokens})

    def _prolong(self, name, seconds):
        self.server.prolongations.append((name, seconds))
        self._reply(204 if name in self.server.alive else 404)

    def _execute(self, code):
        self.server.cells.append(code)
        fault = self.server.fault("execute")
        sandbox = self.server.alive.get(self.headers["E2b-Sandbox-Id"])
        if isinstance(fault, int) or sandbox is None or (events := sandbox.execute(code)) is None:
            self._reply(fault if isinstance(fault, int) else 502)
            return
        events = {"empty": [], "cut": events[:1]}.get(fault, events)
        self._reply(200, "".join(json.dumps(event) + "\n" for event in events).encode())

    def do_DELETE(self):
        if not self._has_key():
            return
        if fault := self.server.fault("kill"):
            self._reply(fault)
        elif sandbox := self.server.alive.pop(self.path.rsplit("/", 1)[1], None):
            sandbox.kill()
            self._reply(204)
        else:
            self._reply(404)

    def do_GET(self):
        if not self._has_key():
            return
        [query] = parse_qs(urlsplit(self.path).query).get("metadata", [""])
        wanted = {(key, value) for key, [value] in parse_qs(query).items()}
        sandboxes = list(self.server.alive.items())
        self._reply(
            200,
            [
                _description(name, s.request)
                for name, s in sandboxes
                if wanted <= s.request["metadata"].items()
            ],
        )


def _description(name, request):
    return {
        "sandboxID": name,
        "templateID": request["templateID"],
        "clientID": "client",
        "envdVersion": "0.5.0",
        "metadata": request["metadata"],
        "state": "running",
        "startedAt": "2026-01-01T00:00:00Z",
        "endAt": "2026-01-01T01:00:00Z",
        "expiresAt": None,
        "pausedRetentionSeconds": None,
        "cpuCount": 2,
        "memoryMB": MEMORY_MIB,
        "diskSizeMB": 1024,
    }


@contextlib.contextmanager
def e2b_standin():
    with E2BStandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
            for sandbox in list(server.alive.values()):
                sandbox.kill()
