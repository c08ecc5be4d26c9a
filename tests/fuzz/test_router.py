"""A router of the test's own answers anything by its protocol. Programs run only in its jail."""

import base64
import http.client
import json
import os
import tempfile
from pathlib import Path

import pytest
from websockets.sync.client import connect

from fuzz.campaign import IS_LONG, fuzz
from fuzz.mutations import JSON_PIECES, TEXTS, garbled, mutated
from grpo_api.grading import GRADE_PATH, Comparison, GradeReply, GradeRequest, Refusal
from grpo_api.sessions import ANSWER, CALL, MAX_OUTPUT_BYTES, SESSION_PATH
from grpo_sandbox.compare import output_matches, value_matches
from support.router import TOKEN, running_router
from support.sessions import SMALL

HEADERS = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
ADD = "def add(a, b):\n    return a + b\n"
HARNESS = {
    "imports": ["import math"],
    "given": "X = 1",
    "prelude": "Y = 2",
    "names": ["add"],
    "setup": "Z = 3",
}
HARNESS |= {"nodeClasses": [], "patched": ["builtins.input"], "maySkip": [], "together": True}
CHECKER = {"language": "python", "convention": "CMS", "source": "print(0.5)", "files": {"a.txt": "1"}}
SUITES = [
    ({"tests": [{"input": "1", "output": "1"}, {"input": {"base64": "/w=="}}]}, "print(input())"),
    ({"tests": [{"input": "1", "output": "1.0"}], "fileIo": True, "preamble": "Verl"}, "print(1)"),
    ({"tests": [{"input": "[1, 2]", "output": "3"}], "function": "add"}, ADD),
    ({"tests": [{"input": '[{"$items": [[1, 2]]}, 2]', "output": "[3]"}], "function": "add"}, ADD),
    ({"tests": [{"input": "", "output": "1"}], "checker": CHECKER}, "print(2)"),
    ({"tests": [{"input": "assert add(1, 2) == 3"}] * 2, "harness": HARNESS | {"runner": "Statements"}}, ADD),
]
# Each of these costs as much as a hundred of the others.
COSTLY = [
    (
        {
            "tests": [{"input": "test_a"}],
            "harness": HARNESS | {"runner": "Pytest", "setup": "def test_a(): pass"},
        },
        ADD,
    ),
    (
        {"tests": [{"input": ""}], "language": "cpp", "files": {"a.h": ""}, "sourceName": "a.cpp"},
        "int main(){}",
    ),
]
COMMON = {
    "limits": {"timeSeconds": 0.5, "memoryMib": 128},
    "stopAtFirstFailure": False,
    "comparison": {"mode": "Tokens", "floatTolerance": 0.001, "unwraps": True},
}
SCRIPTS = {
    "scripts": ["1 + 1", "print('a')\nraise KeyError('b')"],
    "languages": ["python", "python"],
    "timeout": 1,
}
VALUE_PIECES = [*TEXTS, *JSON_PIECES, '{"$items": 1}', '{"$items": [[[], 1]]}', "-", ".", "e", "\r\n", "\t"]


@pytest.fixture(scope="module")
def router():
    with running_router(*SMALL) as router:
        yield router
        assert router.get("/readyz").status_code == 200


def send(router, method, path, body, headers):
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=120)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


def damaged(rng, document):
    for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
        document = mutated(rng, document)
    text = json.dumps(document)
    return garbled(rng, text, JSON_PIECES) if rng.random() < 0.1 else text


def assert_is_brief_refusal(body):
    assert 0 < len(Refusal.model_validate_json(body).message) < 1000


def grade_request(rng):
    suite, source = rng.choice(COSTLY if IS_LONG and rng.random() < 0.03 else SUITES)
    if rng.random() < 0.3:
        case = {name: garbled(rng, str(text), VALUE_PIECES) for name, text in suite["tests"][0].items()}
        suite = suite | {"tests": [case]}
    return damaged(rng, {"suites": [COMMON | suite], "programs": [{"source": source, "suite": 0}]}).encode()


def test_a_request_is_graded_in_full_or_refused(router):
    def check(body):
        status, reply = send(router, "POST", GRADE_PATH, body, HEADERS)
        assert status in (200, 400), (status, reply)
        if status == 400:
            assert_is_brief_refusal(reply)
            return ["refused"]
        request, grades = GradeRequest.model_validate_json(body), GradeReply.model_validate_json(reply).grades
        assert GradeRequest.model_validate_json(request.model_dump_json()) == request
        met = []
        for program, grade in zip(request.programs, grades, strict=True):
            if grade.failure:
                # A client would send it again for ever.
                assert grade.failure.reason != "Outage", grade.failure.message
                assert grade.results == []
            else:
                assert len(grade.results) == len(request.suites[program.suite].tests)
            met += [grade.failure.reason] if grade.failure else [r.verdict.value for r in grade.results]
        return met

    fuzz(grade_request, check, cases=120, reaching=["refused", "Passed", "RuntimeError", "BadSuite"])


def test_a_refusal_does_not_repeat_a_long_key(router):
    body = {"suites": [{"tests": [{"input": "", "k" * 10**5: 1}]}], "programs": [{"source": ""}]}
    _, reply = send(router, "POST", GRADE_PATH, json.dumps(body), HEADERS)
    assert (
        Refusal.model_validate_json(reply).message
        == f"suites.0.tests.0.{'k' * 283}: Extra inputs are not permitted"
    )


def test_open_r1s_scripts_get_one_item_each_or_are_refused(router):
    def check(body):
        status, reply = send(router, "POST", "/execute_batch", body, HEADERS)
        assert status in (200, 400), (status, reply)
        if status == 400:
            assert_is_brief_refusal(reply)
            return ["refused"]
        items = json.loads(reply)
        assert len(items) == len(json.loads(body)["scripts"])
        assert all((item["execution"] is None) != (item["exception_str"] is None) for item in items)
        return ["run"]

    fuzz(lambda rng: damaged(rng, SCRIPTS).encode(), check, cases=30, reaching=["refused", "run"])


def test_no_header_lets_a_stranger_in_or_breaks_the_router(router):
    basic = base64.b64encode(f"user:{TOKEN}".encode()).decode()
    pieces = ["é", "ÿ", " ", "\t", "=", ":", ";", ",", '"', "*", "%ff", "Basic ", "Bearer ", "; charset=x"]

    def make(rng):
        headers = HEADERS | {"Authorization": rng.choice([f"Bearer {TOKEN}", f"Basic {basic}", "Basic /w=="])}
        headers |= rng.choice([{}, {}, {"Origin": "null"}, {"Upgrade": "websocket", "Connection": "upgrade"}])
        for name in rng.sample(sorted(headers), rng.choice([0, 1, 1, 2])):
            headers[name] = garbled(rng, headers[name], pieces)
        path = rng.choice([*[GRADE_PATH, "/execute_batch", SESSION_PATH] * 4, "/v1/pod-orders", "/%ff", "/"])
        method = "GET" if path == SESSION_PATH else rng.choice(["POST"] * 5 + ["PUT"])
        return method, path + rng.choice(["", "?image=%ff", "?%"]), headers

    def has_token(header):
        try:
            return TOKEN in header or TOKEN.encode() in base64.b64decode(header.partition(" ")[2])
        except ValueError:
            return False

    def check(given):
        method, path, headers = given
        status, reply = send(router, method, path, b"{}" if method == "POST" else None, headers)
        assert status in (
            (400, 401, 403, 404, 405, 415) if has_token(headers["Authorization"]) else (401, 404, 405)
        )
        assert_is_brief_refusal(reply)
        return [status]

    fuzz(make, check, cases=100, reaching=[400, 401, 404, 405, 415])


def encoded(data):
    return base64.urlsafe_b64encode(data).decode()


def test_a_session_answers_each_call_or_says_why_it_ends(router):
    names = [
        b"a",
        b"b",
        b"a",
        b".",
        b"",
        b"\xff",
        b"\0",
        b"\n",
        b"-rf",
        b"x" * 255,
        b"x" * 256,
        b"a/" * 70,
        b"link",
    ]
    commands = ["echo a", "printf '\\377'", "mkdir a", "mkfifo b", "ln -s link link", "chmod 0 a", "exit 300"]
    cells = ["1 + 1", "print('\\ud800')", "raise SystemExit('a')", "input()", "print('x' * 10**6)"]

    def call(rng):
        path = b"/".join(rng.choices(names, k=rng.choice([1, 1, 2, 3]))).lstrip(b"/")
        path = encoded(os.fsencode(outside) if rng.random() < 0.1 else path)
        write, read = (
            {"kind": "Write", "path": path, "content": encoded(rng.randbytes(5))},
            {"kind": "Read", "path": path},
        )
        shell = {"kind": "Shell", "source": rng.choice(commands), "timeoutSeconds": 2.0}
        python = {"kind": "Python", "source": rng.choice(cells), "timeoutSeconds": 2.0}
        chosen = rng.choice(
            [[write, read], [write, read], [read], [shell], [python], [{"kind": "EndProcesses"}]]
        )
        return [damaged(rng, each) if rng.random() < 0.25 else json.dumps(each) for each in chosen]

    def parsed(text):
        try:
            return CALL.validate_json(text)
        except ValueError:
            return None

    def is_aimed_elsewhere(given):
        """Damage must not turn a path into one of this machine's own."""
        path = getattr(given, "path", b"")
        return (path.startswith(b"/") or b".." in path) and path != os.fsencode(outside)

    def check(texts):
        met, written = [], None
        url = router.url.replace("http", "ws") + SESSION_PATH
        with connect(url, additional_headers=HEADERS, max_size=None, proxy=None) as socket:
            assert ANSWER.validate_json(socket.recv(60)).kind == "Opened"
            for text in texts:
                if is_aimed_elsewhere(given := parsed(text)):
                    continue
                socket.send(text)
                met.append((answer := ANSWER.validate_json(socket.recv(60))).kind)
                if given is None:
                    assert (answer.kind, answer.reason, len(answer.message) < 1000) == (
                        "Ended",
                        "BadCall",
                        True,
                    )
                    break
                if given.kind in ("Shell", "Python"):
                    assert answer.kind == "Executed", answer
                    assert len(answer.output) < MAX_OUTPUT_BYTES + 1000
                else:
                    assert answer.kind in ("Moved", "FileError"), answer
                if given.kind == "Read" and written and written.path == given.path:
                    assert answer.content == written.content
                    met.append("read back")
                if getattr(given, "path", None) == os.fsencode(outside):
                    assert answer.kind == "FileError"
                written = given if (given.kind, answer.kind) == ("Write", "Moved") else None
        assert outside.read_text() == "kept"
        return met

    with tempfile.TemporaryDirectory() as folder:
        (outside := Path(folder, "outside")).write_text("kept")
        reaching = ["Executed", "read back", "FileError", "Ended"]
        fuzz(lambda rng: [text for _ in range(6) for text in call(rng)], check, cases=12, reaching=reaching)


def test_outputs_match_by_their_meaning():
    def value(rng, depth=0):
        if depth < 3 and rng.random() < 0.4:
            items = [value(rng, depth + 1) for _ in range(rng.randrange(4))]
            return items if rng.random() < 0.6 else {str(at): item for at, item in enumerate(items)}
        return rng.choice(
            [None, True, "é", "", 0, -7, 10**30, 10**400, 0.1, 1e300, float("inf"), float("nan")]
        )

    def make(rng):
        how = Comparison(
            mode=rng.choice(["Lines", "Tokens", "LiveCodeBench"]), float_tolerance=rng.choice([0, 1e-6])
        )
        goal = value(rng)
        return how, goal, garbled(rng, json.dumps(goal, indent=1), VALUE_PIECES).encode()

    def check(given):
        how, goal, other = given
        text = json.dumps(goal, indent=1).encode()
        assert value_matches(json.dumps(goal, ensure_ascii=False, separators=(",", ":")).encode(), text, how)
        assert not value_matches(json.dumps([goal, 1]).encode(), text, how)
        for expected in (text, other):
            assert output_matches(expected.replace(b"\n", b" \r\n") + b"\n\n", expected, how)
            assert not output_matches(expected + b" 1", expected, how)
        verdicts = [
            matches(*pair, how)
            for matches in (output_matches, value_matches)
            for pair in ((other, text), (text, other))
        ]
        assert how.float_tolerance or verdicts[::2] == verdicts[1::2], (
            "with no tolerance the order plays no part"
        )
        return ["equal" if verdicts[2] else "unequal"]

    fuzz(make, check, cases=300, reaching=["equal", "unequal"])
