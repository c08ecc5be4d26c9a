"""A server that each step's reward calls, which lets a campaign see training and slow it down.

It needs neither the API server nor the run's storage, so it works through their outages.
"""

import math
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL_SECONDS = 25
_BRISK_SECONDS, _LONGEST_HOLD_SECONDS = 0.2, STALL_SECONDS / 2
_SOURCE = """
import os, urllib.request

def letters(completions, trainer_state=None, **_):
    attempt, step = os.environ.get("GRPO_ATTEMPT", 0), getattr(trainer_state, "global_step", 0)
    urllib.request.urlopen(f"{URL}/{NAME}/{attempt}/{step}", timeout=600).close()
    return [float(turns[0]["content"][:1].isalpha()) for turns in completions]
"""


class Pace:
    """Of one run. Past the steps that are allowed it crawls, since standing still would be a stall."""

    def __init__(self):
        self._changed = threading.Condition()
        self._allowed, self._callers, self._idle_since, self._longest_pause = 0, 0, None, 0.0
        self.attempt, self.step = 0, -1
        """The newest attempt that has trained, and the furthest step that any has begun."""

    def call(self, attempt, step):
        with self._changed:
            if self._idle_since and not self._callers:
                self._longest_pause = max(self._longest_pause, time.monotonic() - self._idle_since)
            self._callers += 1
            self.attempt, self.step = max(self.attempt, attempt), max(self.step, step)
            self._changed.notify_all()
            self._changed.wait_for(lambda: step < self._allowed, _LONGEST_HOLD_SECONDS)
        time.sleep(_BRISK_SECONDS if self._allowed < math.inf and step == self.step else 0)
        with self._changed:
            self._callers, self._idle_since = self._callers - 1, time.monotonic()

    def allow(self, step):
        with self._changed:
            self._allowed = max(self._allowed, step)
            self._changed.notify_all()

    def until(self, holds, seconds):
        with self._changed:
            return self._changed.wait_for(holds, seconds)

    def longest_pause(self):
        """The longest time from one step's reward to the next's, since this was last asked."""
        with self._changed:
            found, self._longest_pause = self._longest_pause, 0.0
            return found


class Pacer:
    def __init__(self):
        self.url, self.paces, self.on_benchmark = None, defaultdict(Pace), lambda: None

    def reward(self, name):
        """The ConfigMap and the reward for a run, or under the name `benchmark` for its benchmark."""
        data = {f"{name}.py": f"URL, NAME = {self.url!r}, {name!r}\n{_SOURCE}"}
        code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
        return code, {
            "name": "custom",
            "function": f"{name}:letters",
            "configMap": name,
            "timeoutSeconds": 900,
        }


@contextmanager
def running_pacer(host):
    pacer = Pacer()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, attempt, step = self.path.strip("/").split("/")
            pacer.on_benchmark() if name == "benchmark" else pacer.paces[name].call(int(attempt), int(step))
            with suppress(ConnectionError):  # the caller may be the victim
                self.send_response_only(204)
                self.end_headers()

    with ThreadingHTTPServer((host, 0), Handler) as server:
        pacer.url = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield pacer
        finally:
            server.shutdown()
