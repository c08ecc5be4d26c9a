"""A pod whose image is older than the operator runs the whole spec, or none of it."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

from grpo_api.formats import NewerFormat
from grpo_api.pod_spec import in_pod
from grpo_api.reports import Result
from grpo_api.validation import parse_run
from grpo_operator.resources.runtime import config_map
from support.runs import ROOT, make_run, manifest, merged, retriever_manifest, sft_manifest

RELEASE = "9a2a5e0"
SETS_ADDED_FIELD = {"checkpoints": {"maxIntervalSeconds": 600}}


def text_for_pod(run):
    return config_map(run, "name", {})["data"]["run.json"]


@pytest.mark.parametrize("document", [manifest(), sft_manifest(), retriever_manifest()])
@pytest.mark.parametrize("changes", [{}, SETS_ADDED_FIELD])
def test_pod_of_this_release_reads_the_same_spec(document, changes):
    run = parse_run(merged(document, {"spec": changes}), "test")
    assert in_pod(text_for_pod(run).encode()).spec == run.spec


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"spec": {"training": {"novel": 1}, "other": {}}}, "spec.training.novel, spec.other"),
        ({"spec": {"rewards": [{"name": "accuracy", "novel": True}]}}, "spec.rewards.0.novel"),
        ({"spec": {"algorithm": {"loss": "novel"}}}, "this value of spec.algorithm.loss"),
        ({"kind": "NovelRun"}, "the kind NovelRun"),
    ],
)
def test_pod_names_what_it_does_not_know_and_the_fix(changes, named):
    with pytest.raises(NewerFormat, match=f"does not know {named}. Name a newer image"):
        in_pod(json.dumps(merged(manifest(), changes)).encode())


@pytest.mark.parametrize(
    "module",
    [
        "grpo_trainer",
        *(
            pytest.param(f"grpo_trainer.{job}", marks=pytest.mark.slow)
            for job in ("preflight --hub", "benchmarks --benchmark=a --step=0", "publishing")
        ),
    ],
)
def test_each_kind_of_pod_fails_for_good(tmp_path, module):
    (tmp_path / "run.json").write_text(json.dumps(manifest(training={"novel": 1})))
    (tmp_path / "order.json").write_text(json.dumps({"step": 1, "repo": "a/b", "revision": "main"}))
    env = {f"GRPO_{name.upper()}_FILE": str(tmp_path / f"{name}.json") for name in ("run", "order", "result")}
    command = [sys.executable, "-m", *module.split()]
    assert subprocess.run(command, env=os.environ | env | {"RANK": "0"}, capture_output=True).returncode == 1
    failure = Result.model_validate_json((tmp_path / "result.json").read_bytes()).failure
    assert (failure.reason, failure.is_retryable) == ("NewerFormat", False)
    assert "spec.training.novel" in failure.message


READ_AS_RELEASED = """
import sys
sys.path[:0] = ["crds", "trainer"]
from grpo_trainer.failures import describe
from grpo_trainer.pod import read_run

for file in sys.argv[1:]:
    try:
        print(read_run({"GRPO_RUN_FILE": file}).kind)
    except Exception as error:
        print(describe(error, 0).message)
"""


def test_released_image_runs_a_spec_that_it_knows_and_refuses_one_that_it_does_not(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "crds", "trainer"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the checkout lacks the release's commit")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    (tmp_path / "known.json").write_text(text_for_pod(make_run()))
    (tmp_path / "newer.json").write_text(text_for_pod(make_run(**SETS_ADDED_FIELD)))
    command = [sys.executable, "-c", READ_AS_RELEASED, "known.json", "newer.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.partition("\n")[0], done.stderr) == ("GRPORun", "")
    assert "does not know spec.checkpoints.maxIntervalSeconds. Name a newer image" in done.stdout
