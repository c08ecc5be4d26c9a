"""A real sandbox router as a process, and a plain client for it."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
import time

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from grpo_api.contract import Env
from grpo_api.grading import GRADE_PATH, Case, GradeReply, GradeRequest, Program, Suite
from grpo_sandbox.jail.landlock import kernel_abi
from grpo_sandbox.jail.syscalls import SUPPORTED

TOKEN = "token-of-the-tests"
COMMAND = [sys.executable, "-m", "grpo_sandbox", "--port", "0"]

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def need_jail():
    if not (SUPPORTED and kernel_abi()):
        pytest.skip("the jail needs Linux with Landlock")


def suite(*tests, **options):
    """Each test is a pair of input and output."""
    return Suite(tests=[Case(input=given, output=wanted) for given, wanted in tests or [("", "")]], **options)


def request_for(tests, *sources):
    sources = [textwrap.dedent(source) if isinstance(source, str) else source for source in sources]
    return GradeRequest(suites=[tests], programs=[Program(source=source) for source in sources])


def verdicts(grade):
    assert grade.failure is None, grade.failure
    return [result.verdict.value for result in grade.results]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Router:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().strip().removeprefix("listening on ")
        assert self.url.startswith("http://127.0.0.1:"), "the router did not start"

    def get(self, path):
        return requests.get(self.url + path, timeout=30)

    def post(self, body, path=GRADE_PATH, headers=None, **options):
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json", **(headers or {})}
        data = body.model_dump_json().encode() if isinstance(body, GradeRequest) else body
        return requests.post(self.url + path, data, headers=headers, timeout=60, **options)

    def send(self, request):
        reply = self.post(request)
        assert reply.status_code == 200, reply.text
        return GradeReply.model_validate_json(reply.content).grades

    def grade(self, tests, source):
        return self.send(request_for(tests, source))[0]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"grpo_sandbox_{name}" and s.labels == labels)


@contextlib.contextmanager
def running_router(*flags, **variables):
    need_jail()
    environment = {**os.environ, Env.SANDBOX_TOKEN: TOKEN, **variables}
    with subprocess.Popen([*COMMAND, *flags], env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Router(process)
        finally:
            process.terminate()


def refusal(*flags, **variables):
    """What a router that must not start writes to stderr."""
    need_jail()
    done = subprocess.run(
        [*COMMAND, *flags], env={**os.environ, **variables}, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr
