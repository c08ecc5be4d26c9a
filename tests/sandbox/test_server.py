"""The router as a service: who gets in, back-pressure, failures, shutdown."""

import contextlib
import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from grpo_api.grading import GRADE_PATH, MAX_REQUEST_BYTES, GradeReply, Limits, Refusal
from grpo_sandbox import capacity
from grpo_sandbox.jail.job import MIB
from support.router import TOKEN, refusal, request_for, running_router, suite, verdicts, wait_until

# Runs until the test removes the file that it makes.
HELD = "import os, time\nopen('held', 'w').close()\nwhile os.path.exists('held'): time.sleep(0.01)\n"
PATIENT = suite(limits=Limits(time_seconds=40, memory_mib=100))


def held(folder):
    return list(folder.glob("*/*/held"))


def zygotes(router):
    pid = router.process.pid
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def has_ended(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def send_headers(router, length):
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=30)
    headers = {
        "Authorization": f"Bearer {TOKEN}",
        "Content-Type": "application/json",
        "Content-Length": length,
    }
    connection.request("POST", GRADE_PATH, headers=headers)
    return connection


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("router")


@pytest.fixture(scope="module")
def small(folder):
    flags = ("--workers", "2", "--memory-mib", "150", "--queue-programs", "3", "--queue-mib", "1")
    with running_router(*flags, TMPDIR=str(folder)) as router:
        yield router


@pytest.mark.parametrize("path", [GRADE_PATH, "/execute_batch"])
@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer é", "Basic eDp4", TOKEN])
def test_work_needs_the_token(router, path, header):
    assert router.post(b"{}", path, {"Authorization": header}).status_code == 401


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/health", "/metrics"])
def test_probes_need_no_token(router, path):
    assert router.get(path).status_code == 200


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "Invalid JSON"),
        (b'{"suites": [{"tests": []}], "programs": [{"source": ""}]}', "suites.0.tests"),
        (
            b'{"suites": [{"tests": [{"input": ""}]}], "programs": [{"source": "", "suite": 1}]}',
            "names a suite",
        ),
        (b'{"suites": [{"tests": [{"input": {"base64": "!"}}]}]}', "suites.0.tests.0.input"),
        (b'{"suites": [{"language": "cpp", "tests": [{"input": ""}], "files": {"../x": ""}}]}', "files"),
    ],
)
def test_a_malformed_request_is_told_what_is_wrong(router, body, words):
    reply = router.post(body)
    assert reply.status_code == 400
    assert words in Refusal.model_validate_json(reply.content).message


def test_other_encodings_and_oversized_bodies_are_refused_unread(router):
    assert router.post(b"{}", headers={"Content-Type": "text/plain"}).status_code == 415
    assert router.post(b"{}", headers={"Content-Encoding": "gzip"}).status_code == 415
    with contextlib.closing(send_headers(router, MAX_REQUEST_BYTES + 1)) as connection:
        assert connection.getresponse().status == 413


def test_identical_work_is_graded_once(router):
    before = router.metric("tests_total", verdict="Passed"), router.metric("reused_grades_total")
    same, other = "print('once')", "print('once' )"
    assert all(grade.passed for grade in router.send(request_for(suite(("", "once")), same, other, same)))
    assert router.grade(suite(("", "once")), same).passed
    after = router.metric("tests_total", verdict="Passed"), router.metric("reused_grades_total")
    assert (after[0] - before[0], after[1] - before[1]) == (2, 2)
    assert not router.grade(suite(("o", "nce")), same).passed
    assert not router.grade(suite(("", "once"), limits=Limits(time_seconds=1e-9)), same).passed


def test_a_full_queue_pushes_back_and_stays_ready(small, folder, pool):
    work = pool.submit(small.send, request_for(PATIENT, HELD, "1", "2"))
    [file] = wait_until(lambda: held(folder))
    reply = small.post(request_for(suite(), "3"))
    assert (reply.status_code, int(reply.headers["Retry-After"]) >= 1) == (429, True)
    assert small.get("/readyz").status_code == 200
    file.unlink()
    assert [grade.passed for grade in work.result()] == [True] * 3
    assert small.grade(suite(), "3").passed


def test_requests_in_progress_are_bounded_in_size(small):
    with contextlib.closing(send_headers(small, 2 * MIB)):
        wait_until(lambda: small.metric("request_bytes"))
        assert small.post(request_for(suite(), "4")).status_code == 429
    wait_until(lambda: not small.metric("request_bytes"))


def test_programs_wait_until_their_memory_limits_fit(small, folder, pool):
    work = pool.submit(small.send, request_for(PATIENT, HELD + "#1", HELD + "#2"))
    wait_until(lambda: small.metric("busy_workers") == 2)
    while not work.done():
        files = held(folder)
        assert len(files) <= 1
        if files and small.get("/healthz") and len(held(folder)) == 1:
            files[0].unlink()
    assert [grade.passed for grade in work.result()] == [True, True]


def test_memory_that_the_router_lacks_is_not_the_programs_fault(small):
    grade = small.grade(suite(limits=Limits(memory_mib=500)), "data = b'x' * (200 << 20)")
    assert grade.failure.reason == "BadSuite"
    assert "only 150" in grade.failure.message


def test_closing_the_connection_withdraws_the_work(small, folder):
    body = request_for(PATIENT, HELD + "#withdrawn").model_dump_json().encode()
    with contextlib.closing(send_headers(small, len(body))) as connection:
        connection.send(body)
        wait_until(lambda: held(folder))
    wait_until(lambda: not held(folder) and not small.metric("busy_workers"))
    assert small.grade(suite(), "5").passed


def test_a_killed_zygote_is_retried_and_then_an_outage_that_is_not_remembered(tmp_path, pool):
    def kill_the_jail():
        [file] = wait_until(lambda: held(tmp_path))
        os.kill(*zygotes(router), signal.SIGKILL)
        wait_until(lambda: not file.exists())

    with running_router("--workers", "1", TMPDIR=str(tmp_path)) as router:
        work = pool.submit(router.grade, PATIENT, HELD)
        kill_the_jail()
        kill_the_jail()
        assert (work.result().failure.reason, work.result().score) == ("Outage", None)
        assert router.metric("programs_total", result="Outage") == 1

        work = pool.submit(router.grade, PATIENT, HELD)
        kill_the_jail()
        wait_until(lambda: held(tmp_path))[0].unlink()
        assert verdicts(work.result()) == ["Passed"]

        os.kill(*zygotes(router), signal.SIGKILL)
        tmp_path.rename(moved := tmp_path.with_suffix(".moved"))
        assert router.grade(suite(), "6").failure.reason == "Outage"
        assert (router.get("/readyz").status_code, router.get("/healthz").status_code) == (503, 200)
        moved.rename(tmp_path)
        assert router.get("/readyz").status_code == 200


def test_sigterm_finishes_accepted_work_and_refuses_more(tmp_path, pool):
    with running_router(TMPDIR=str(tmp_path)) as router:
        work = pool.submit(router.grade, PATIENT, HELD)
        [file] = wait_until(lambda: held(tmp_path))
        router.process.terminate()
        wait_until(lambda: router.get("/readyz").status_code == 503)
        assert router.post(request_for(suite(), "")).status_code == 503
        file.unlink()
        assert work.result().passed
        assert router.process.wait(30) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_work_that_a_stopping_router_cannot_finish_gets_no_grade_and_leaves_nothing(tmp_path, pool, number):
    with running_router("--drain-seconds", "0.05", TMPDIR=str(tmp_path)) as router:
        work = pool.submit(router.grade, PATIENT, HELD)
        wait_until(lambda: held(tmp_path))
        [zygote] = zygotes(router)
        program = int(Path(f"/proc/{zygote}/task/{zygote}/children").read_text())
        router.process.send_signal(number)
        assert isinstance(work.exception(), requests.RequestException)
    wait_until(lambda: has_ended(zygote) and has_ended(program) and not list(tmp_path.iterdir()))


@pytest.mark.acceptance
def test_a_long_wait_is_filled_with_heartbeats(small, folder):
    reply = small.post(request_for(PATIENT, HELD + "#long"), stream=True)
    chunks = reply.iter_content(None)
    assert next(chunks) == b"\n"
    held(folder)[0].unlink()
    assert GradeReply.model_validate_json(b"".join(chunks)).grades[0].passed


def test_without_landlock_it_refuses_to_start_and_says_why(tmp_path):
    message = refusal("--max-landlock-abi", "0", GRPO_RESULT_FILE=str(tmp_path / "result"))
    assert "Linux 5.13" in message
    assert (tmp_path / "result").read_text() == message.strip()


def test_it_refuses_to_serve_a_network_without_a_token():
    assert "GRPO_SANDBOX_TOKEN" in refusal("--host", "0.0.0.0", GRPO_SANDBOX_TOKEN="")


def test_a_runtime_without_landlock_runs_one_program_at_a_time_and_refuses_what_needs_files():
    with running_router("--workers", "4", "--isolation", "Runtime", "--max-landlock-abi", "0") as router:
        assert router.metric("workers") == 1
        assert "need Landlock" in router.grade(suite(file_io=True), "").failure.message


def test_open_r1s_client_works_with_the_token_in_its_address(router):
    graded = """
        import subprocess
        command = ["python3", "-c", "print(input()[::-1])"]
        done = subprocess.run(command, input="ab", text=True, capture_output=True)
        print("log")
        (done.stdout == "ba\\n") / 2
    """
    scripts = [graded, "1 / 0", "x = 1", "import time; time.sleep(30)", "echo"]
    body = {"scripts": scripts, "languages": [*["python"] * 4, "bash"], "timeout": 1, "request_timeout": 1}
    url = router.url.replace("//", f"//open-r1:{TOKEN}@") + "/execute_batch"
    scored, failed, silent, slow, foreign = requests.post(url, json=body, timeout=30).json()
    assert scored == {
        "execution": {
            "results": [{"text": "0.5", "is_main_result": True}],
            "logs": {"stdout": ["log\n"], "stderr": []},
            "error": None,
            "execution_count": 1,
        },
        "exception_str": None,
    }
    assert failed["execution"]["error"]["name"] == "ZeroDivisionError"
    assert silent["execution"]["results"] == []
    assert slow["execution"]["error"]["name"] == "TimeoutError"
    assert foreign["execution"] is None
    assert "bash" in foreign["exception_str"]
    assert router.post(json.dumps({**body, "languages": []}), "/execute_batch").status_code == 400


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": f"{1500 * MIB}"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": f"{1500 * MIB}",
        },
    ],
    ids=["v2", "v1"],
)
def test_defaults_follow_the_containers_limits(tmp_path, files):
    assert capacity.cores(tmp_path) == len(os.sched_getaffinity(0))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert capacity.cores(tmp_path) == 1
    assert capacity.memory_for_programs(1, tmp_path) == (1500 - 512 - 128) * MIB
