"""Whatever pods serve as progress or leave as a result, the operator plans on, and writes a valid status."""

import asyncio
import contextlib
import json
import random

import aiohttp
from pydantic import ValidationError

from controller.busy_world import HUB, MATH
from controller.world import World
from fuzz.campaign import fuzz
from fuzz.mutations import JSON_PIECES, garbled, instance, mutated, places
from grpo_api.formats import NewerFormat
from grpo_api.reports import MAX_PROGRESS_BYTES, MAX_RESULT_BYTES, ProgressReport, Result, result_limit
from grpo_api.series import MAX_STEP
from grpo_api.status import Status
from grpo_operator import endings, metrics, naming, parsing
from grpo_operator.polling import fetch_report
from grpo_operator.resources import trainer
from grpo_operator.status import events

PROGRESS, RESULT = ProgressReport.model_json_schema(), Result.model_json_schema()
METADATA = {"name": "pod", "namespace": "team", "uid": "1"}
RUNS = [
    {},
    {"workers": {"nodes": 2}, "preflight": {"enabled": True}},
    {"hub": HUB, "benchmarks": MATH},
    {"benchmarks": MATH, "evaluation": {"patience": 2}},
]
HTTP_PIECES = [
    "\r\n",
    "\n",
    "\0",
    " ",
    "-1",
    "ffffffffffffffff",
    "Transfer-Encoding: chunked\r\n",
    "x" * 9000,
]
KNOWN_REASONS = ["Crashed", "Terminated", "PeerLost", "ExportNotFound", "StorageUnavailable", "NewerFormat"]


def progress_document(rng):
    document = instance(rng, PROGRESS) | {"attempt": 1, "formatVersion": 1}
    if rng.random() < 0.7:
        document["progress"]["totalSteps"] = 10
        first = rng.choice([1, 2, MAX_STEP - 1])
        document["exported"] = [{"first": first, "last": rng.choice([first + 1, MAX_STEP]), "stride": 1}]
    return document


def result_document(rng, part):
    """Mostly of the kind that the pod owes."""
    document = {"formatVersion": 1}
    for name in sorted({part, rng.choice([part, "failure", "failure", *RESULT["properties"]])}):
        document[name] = instance(rng, RESULT["properties"][name], RESULT)
    if "report" in document:
        document["report"] = progress_document(rng)
    if "failure" in document and rng.random() < 0.5:
        document["failure"]["reason"] = rng.choice(KNOWN_REASONS)
    return document


def on_the_wire(rng, document):
    text = json.dumps(mutated(rng, document) if rng.random() < 0.15 else document, separators=(",", ":"))
    return garbled(rng, text, JSON_PIECES) if rng.random() < 0.1 else text


def assert_can_be_stored(old, status, now):
    """The API server refuses a status that breaks the schema, and the run would then stand still for good."""
    stored = json.loads(json.dumps(status.to_json(), allow_nan=False, ensure_ascii=False).encode())
    assert Status.model_validate(stored) == status
    numbers = [owner[key] for owner, key in places(stored) if isinstance(owner[key], int)]
    assert all(abs(number) < 2**63 for number in numbers), "Kubernetes has no integers over 64 bits"
    events(old or Status(), status)
    list(metrics.samples(status, now))


def make_pass(world):
    old = world.status
    assert_can_be_stored(old, world.step().status, world.now)


def part_owed_by(job):
    if (component := job["metadata"]["labels"][naming.COMPONENT_LABEL]) != "job":
        return "report" if component == "trainer" else "checks"
    command = " ".join(job["spec"]["template"]["spec"]["containers"][0]["command"])
    return "score" if "benchmarks" in command else "publication" if "publishing" in command else "inventory"


def last_words(rng, part, trouble):
    if rng.random() < trouble:
        return on_the_wire(rng, result_document(rng, part))
    return json.dumps({part: instance(rng, RESULT["properties"][part], RESULT)})


def play(seed):
    """A run in which each pod says what it likes, for a few rounds."""
    rng, met, said = random.Random(seed), set(), []
    trouble = rng.choice([0.05, 0.8])
    world = World(restarts={"limit": 5, "backoffSeconds": 0}, **rng.choice(RUNS))
    try:
        for _ in range(8):
            make_pass(world)
            make_pass(world)
            for job in world.of("Job"):
                pods, part = [pod for pod in world.of("Pod") if pod["owner"] is job], part_owed_by(job)
                if not pods:
                    world.start_pods(job)
                elif part == "report" and rng.random() > trouble / 2:
                    document = progress_document(rng) | {"attempt": world.status.attempt.number}
                    with contextlib.suppress(ValidationError):  # by a rule that the schema does not show
                        world.report = ProgressReport.model_validate_json(json.dumps(document))
                    said.append(document)
                elif running := [pod for pod in pods if pod["status"]["phase"] == "Running"]:
                    # The kubelet cuts a message at a number of bytes.
                    message = last_words(rng, part, trouble).encode()[:MAX_RESULT_BYTES]
                    world.end(rng.choice(running), rng.choice([0, 0, 1]), message.decode(errors="replace"))
                    said.append(message)
                    met.add(part)
    except BaseException as error:
        error.add_note(f"The pods last said: {said[-2:]}")
        raise
    return {*met, world.status.phase, *["best"] * bool(world.status.best)}


def test_a_run_outlives_whatever_its_pods_say():
    reaching = ["report", "checks", "score", "publication", "Running", "Failed"]
    fuzz(lambda rng: rng.randrange(2**32), play, cases=40, reaching=reaching)


def ended_with(message):
    state = {"terminated": {"exitCode": 1, "message": message}}
    return parsing.pod(
        {"metadata": METADATA, "status": {"containerStatuses": [{"name": "main", "state": state}]}}
    )


def test_a_result_fits_its_limit_and_a_cut_one_says_nothing_untrue():
    def make(rng):
        document = result_document(rng, rng.choice(["report", "checks", "failure"]))
        return document, result_limit(rng.choice([1, 3, 4])), rng.random()

    def check(given):
        document, limit, share = given
        try:
            result = Result.model_validate_json(json.dumps(document))
        except ValueError:
            return ["invalid"]
        if result.format_version != 1:
            return ["newer"]
        whole = result.encode(10**9)
        assert endings.result_of(ended_with(whole.decode()), "main") == result
        short = Result.model_validate_json(result.encode(limit))
        assert (short.failure and short.failure.reason) == (result.failure and result.failure.reason)
        if not (result.checks or result.publication or result.inventory):
            assert len(result.encode(limit)) <= limit
        cut = endings.result_of(ended_with(whole[: int(share * len(whole))].decode(errors="ignore")), "main")
        if cut is None:
            return ["lost"]
        assert cut.failure == result.failure
        assert (cut.checks or []) == (result.checks or [])[: len(cut.checks or ())]
        if cut.report:
            assert (cut.report.exported, cut.report.progress.step) == (
                result.report.exported,
                result.report.progress.step,
            )
        return ["salvaged"]

    fuzz(make, check, cases=150, reaching=["lost", "salvaged"])


def test_any_answer_to_a_poll_is_a_report_or_none():
    answer = b""

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    def make(rng):
        body = on_the_wire(rng, progress_document(rng)).encode() + b" " * rng.choice(
            [0] * 20 + [MAX_PROGRESS_BYTES]
        )
        head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        is_whole = rng.random() < 0.6
        return (head if is_whole else garbled(rng, head, HTTP_PIECES)).encode(), body, is_whole

    def check(given):
        nonlocal answer
        head, body, is_whole = given
        answer = head + body
        try:
            report = runner.run(fetch_report(session, parsing.pod(pod)))
        except NewerFormat:
            return ["newer"]
        try:
            served = ProgressReport.model_validate_json(body) if len(body) <= MAX_PROGRESS_BYTES else None
        except ValueError:
            served = None
        assert report == served or not is_whole
        assert report is None or ProgressReport.model_validate_json(report.model_dump_json()) == report
        return ["read" if report else "ignored"]

    async def start():
        return await asyncio.start_server(serve, "127.0.0.1", 0), aiohttp.ClientSession()

    with asyncio.Runner() as runner:
        server, session = runner.run(start())
        port = {"name": trainer.PROGRESS_PORT_NAME, "containerPort": server.sockets[0].getsockname()[1]}
        running = {"name": trainer.CONTAINER, "state": {"running": {}}}
        pod = {
            "metadata": METADATA,
            "spec": {"containers": [{"ports": [port]}]},
            "status": {"podIP": "127.0.0.1", "containerStatuses": [running]},
        }
        try:
            fuzz(make, check, cases=100, reaching=["read", "ignored"])
        finally:
            runner.run(session.close())
            server.close()
