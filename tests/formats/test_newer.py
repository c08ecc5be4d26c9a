"""What a later release stored is refused, with the advice to upgrade, and is left as it is."""

import asyncio
import gzip
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from controller.passes import poll
from controller.world import World
from grpo_api import formats
from grpo_api.formats import NewerFormat
from grpo_api.reports import PublishOrder, Result
from grpo_api.training import Model
from grpo_cli.traces import traces as print_traces
from grpo_operator.local.folders import load_run, taken
from grpo_operator.plan import plan
from grpo_operator.settings import Settings
from grpo_trainer.benchmarks.folder import ResultsFolder
from grpo_trainer.benchmarks.job import settled
from grpo_trainer.health import load_history
from grpo_trainer.health.folder import ScoreReader
from grpo_trainer.publishing.publisher import publish
from grpo_trainer.publishing.revisions import STAMP
from grpo_trainer.retriever import job as retriever_job
from grpo_trainer.runtime.failures import describe
from grpo_trainer.storage.model_files import fetch_description
from grpo_trainer.storage.resuming import foreign_checkpoint
from grpo_trainer.storage.run_folder import RunFolder
from support.hub_standin import WRITE_TOKEN, Commit, Repo, running_hub
from support.runs import make_run, make_spec

RUN = Path("grpo")
FOLDER = RUN / "format.json"
PROGRESS = RUN / "progress.json"
MARKER = RUN / "checkpoints/step-000000002/complete.json"
EXPORT = RUN / "exports/step-000000002/grpo-export.json"
RESULTS = RUN / "benchmarks/custom/step-000000002"
TRACE = Path("lake/traces/step-000000001.jsonl.gz")
FILE_URL = "/{repo_id}/resolve/{revision}/{filename}"
# Nothing but the version can be relied on.
NEWER = '{"formatVersion": 99}'
ADVICE = r"has format 99, and this release reads \d+\. Upgrade grpo-operator"


def make_newer(file):
    assert b'"formatVersion"' in (gzip.open if file == TRACE else open)(file, "rb").read()
    file.write_bytes(gzip.compress(NEWER.encode()) if file == TRACE else NEWER.encode())


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.name != ".lock"}


def take_over(spec):
    RunFolder(RUN, 2, spec).take_over()


def take_over_lake(spec):
    RunFolder(Path("lake"), 2, spec).take_over()


def resume_from(spec):
    foreign_checkpoint(RUN, spec)


def benchmark(spec):
    settled(spec.benchmarks[0], RUN, 2, lambda _: pytest.fail("it is scored again"))


def compare_with(_):
    ResultsFolder(RESULTS).finished()


def write_results(_):
    with ResultsFolder(RESULTS).held():
        pass


def start_from(_):
    fetch_description(Model(name=str(EXPORT.parent)))


def run_locally(_):
    with taken(RUN):
        pass


def status(_):
    load_run(RUN)


def doctor(_):
    load_history(RUN)


def read_traces(_):
    print_traces(Path("lake"))


READERS = {
    FOLDER: (take_over, resume_from, benchmark, run_locally, status, doctor),
    Path("lake/format.json"): (read_traces,),
    MARKER: (take_over, resume_from),
    EXPORT: (take_over, start_from),
    PROGRESS: (take_over, doctor),
    RESULTS / "summary.json": (benchmark, compare_with, write_results, doctor),
    RESULTS / "settings.json": (benchmark, compare_with, write_results),
    TRACE: (take_over_lake, read_traces),
}


@pytest.mark.parametrize(
    ("file", "read"),
    [pytest.param(f, read, id=f"{f.name}-{read.__name__}") for f, each in READERS.items() for read in each],
)
def test_newer_file_is_refused_and_nothing_changes(samples, file, read):
    spec = load_run(RUN).spec
    make_newer(file)
    before = contents(samples)
    with pytest.raises(NewerFormat, match=ADVICE) as caught:
        read(spec)
    failure = describe(caught.value, 0)
    assert (failure.reason, failure.is_retryable, contents(samples)) == ("NewerFormat", False, before)
    assert str(file.parent) in failure.message


@pytest.mark.parametrize("name", formats.BENCHMARK_RESULTS.files)
def test_retriever_reuses_no_picks_of_a_newer_benchmark(samples, name):
    spec, sibling = load_run(folder := Path("retriever")).spec, folder / "benchmarks/fact_f1/step-000000002"
    other = spec.benchmarks[0].model_copy(update={"name": "fact_em"})
    spec = spec.model_copy(update={"benchmarks": [*spec.benchmarks, other]})
    make_newer(sibling / name)
    before = contents(samples)
    with pytest.raises(NewerFormat, match=f"{sibling / name}.*{ADVICE}"):
        retriever_job.score_step(spec, folder, label="fact_em", step=2, on_gpu=False)
    assert contents(samples) == before


def test_what_a_save_writes_states_its_version(tmp_path):
    (folder := RunFolder(tmp_path, 1, make_spec())).take_over()
    (folder.staging / "export").mkdir(parents=True)
    folder.commit(folder.staging, 1, 1)
    places = {
        formats.RUN_FOLDER: "",
        formats.CHECKPOINT: "checkpoints/step-000000001",
        formats.EXPORT: "exports/step-000000001",
    }
    for format_, place in places.items():
        format_.check_folder(tmp_path / place)
        with pytest.raises(NewerFormat):  # as the release before this format would see it
            replace(format_, version=format_.version - 1).check_folder(tmp_path / place)


def test_results_with_a_further_setting_are_not_taken_for_damaged(samples):
    settings = json.loads((RESULTS / "settings.json").read_text())
    settings["benchmark"]["addedLater"] = 1
    (RESULTS / "settings.json").write_text(json.dumps(settings))
    assert ResultsFolder(RESULTS).finished()


def test_newer_score_does_not_end_training(samples):
    make_newer(RESULTS / "summary.json")
    assert list(ScoreReader(RUN).read()["custom"]) == [0]


def test_tidy_job_removes_no_newer_export(samples):
    make_newer(EXPORT)
    env = os.environ | {"GRPO_RUN_DIR": str(RUN), "GRPO_RESULT_FILE": "result"}
    subprocess.run([sys.executable, "-m", "grpo_trainer.tidy", "--through=2"], env=env, timeout=120)
    assert re.search(ADVICE, Result.model_validate_json(Path("result").read_bytes()).failure.message)
    assert EXPORT.exists()


@pytest.mark.parametrize("newer", [FOLDER, EXPORT, STAMP], ids=str)
def test_nothing_newer_is_published_or_replaced_on_the_hub(samples, monkeypatch, newer):
    run = make_run(hub={"repo": "org/model", "overwrite": True})
    with running_hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", hub.url + FILE_URL)
        repo = hub.repos["org/model"] = Repo(True)
        if newer == STAMP:
            repo.branches["main"] = Commit(repo.branches["main"], "Add", {STAMP: NEWER.encode()})
        else:
            make_newer(newer)
        with pytest.raises(NewerFormat, match=ADVICE):
            publish(run, RUN, PublishOrder(step=2, repo="org/model", revision="main"), WRITE_TOKEN)
    assert {method for method, _ in hub.requests} <= {"GET", "HEAD"}


def test_pod_with_newer_progress_is_not_restarted_as_stalled():
    async def ask():
        async def answer(_):
            return web.Response(text=NEWER)

        app = web.Application()
        app.router.add_get("/progress", answer)
        async with TestServer(app) as server:
            await poll(server.port)

    with pytest.raises(NewerFormat, match=ADVICE) as caught:
        asyncio.run(ask())
    (world := World()).start()
    world.progress(1)
    world.settle().report = None
    world.settle()
    observed, late = world.observed(), world.now.replace(year=2027)
    assert plan(world.run, observed, Settings(), now=late).status.last_interruption
    status = plan(world.run, replace(observed, newer_report=str(caught.value)), Settings(), now=late).status
    stalled = status.condition("Stalled")
    assert (status.last_interruption, stalled.status, stalled.reason) == (None, "Unknown", "NewerFormat")


@pytest.mark.parametrize("code", [0, 1])
def test_newer_result_of_a_pod_ends_the_run_with_no_retry(code):
    (pod,) = (world := World()).start()
    world.end(pod, code, NEWER)
    assert (world.settle().status.phase, world.reason, world.status.restarts) == ("Failed", "NewerFormat", 0)
    assert re.search(ADVICE, world.status.condition("Failed").message)
