"""What earlier releases stored still opens."""

import gzip
import json
import re
import shutil
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
import yaml

from api.schema_walk import all_fields
from formats.field_list import default_of, parsed
from grpo_api import VERSION
from grpo_api.kinds import RESOURCES, SWEEP
from grpo_api.reports import ProgressReport, Result
from grpo_api.validation import parse_object
from grpo_api.variants import members_of
from grpo_cli.report.runs import read_runs
from grpo_operator.local.folders import load_run
from grpo_operator.observed import Observed
from grpo_operator.plan import plan
from grpo_operator.settings import Settings
from grpo_trainer import train
from grpo_trainer.benchmarks.folder import ResultsFolder
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.episodes import traces
from grpo_trainer.publishing.revisions import STAMP, Stamp
from grpo_trainer.retriever import job as retriever_job
from grpo_trainer.retriever import train as retriever_train
from grpo_trainer.storage import trace_files
from support.in_process import run_here
from support.local import distance, grpo, metrics_of, weights_of, write_manifest

HERE = Path(__file__).parent


def is_within(old, new):
    """Whether all of `old` is still there. A later release may add fields."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and is_within(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def stored(path):
    return json.loads(Path(path).read_text())


def test_this_release_has_samples():
    assert (HERE / VERSION / "objects.yaml").exists(), "write them as write_samples.py says"


def test_no_field_is_gone_or_has_another_type_or_default_or_fewer_choices(samples):
    today = {(kind, path): node for kind in RESOURCES for path, node in all_fields(kind)}
    for kind, path, type_, choices, default in map(parsed, Path("fields.txt").read_text().splitlines()):
        node = today[kind, path]
        assert node.get("type", "any") == type_, path
        assert set(choices) <= set(node.get("enum", choices)), path
        # The description of an option of TRL may state a default that the release left unsaid.
        is_newly_stated = ".trainerArgs." in path and not default and "default" not in node
        assert is_newly_stated or default_of(node) == default, path


def test_objects_of_every_kind_lose_nothing_and_can_be_planned(samples):
    documents = list(yaml.safe_load_all(Path("objects.yaml").read_text()))
    assert {document["kind"] for document in documents} >= {"GRPORun", "SFTRun", "RetrieverRun", SWEEP}
    for document in documents:
        obj = parse_object(document, "objects.yaml")
        assert document["status"]["conditions"]
        assert is_within(document, obj.to_json())
        if obj.kind == SWEEP:
            names = {member.run.metadata.name for member in members_of(obj, "")}
            assert names == {entry.run for entry in obj.status.leaderboard}
        else:
            status = plan(obj, Observed(), Settings(), now=datetime.now(UTC)).status
            assert (status.storage, status.checkpoints) == (obj.status.storage, obj.status.checkpoints)


@pytest.mark.parametrize(
    ("model", "file"),
    [(ProgressReport, "grpo/progress.json"), (Result, "termination-message.json"), (Stamp, STAMP)],
)
def test_documents_lose_nothing(samples, model, file):
    assert is_within(stored(file), model.model_validate(stored(file)).to_json())


def optimiser_steps(state):
    """Every count of steps in a saved state, wherever the trainer keeps its optimiser."""
    if not isinstance(state, dict):
        return set()
    return {int(state["step"])} if "exp_avg" in state else set().union(*map(optimiser_steps, state.values()))


def assert_resumed(folder, metrics_before):
    rows = metrics_of(folder)
    assert (rows[:2], [row["attempt"] for row in rows]) == (metrics_before[:2], [1, 1, 2, 2])
    states = (torch.load(file, weights_only=False) for file in folder.glob("checkpoints/step-*4/**/*.pt"))
    assert set().union(*map(optimiser_steps, states)) == {4}
    assert stored(folder / "exported.json") == [2, 4]


def assert_weights_went_on_from_step_2(folder):
    """The rate falls, so the last two steps go less far than the first two."""
    saved, last = (weights_of(folder / f"exports/step-00000000{step}") for step in (2, 4))
    assert 0 < distance(last, saved) < distance(last, weights_of("model"))


def places_in_the_data(folder):
    """The epoch after each step, and the prompts that it kept as samples. A folder keeps those of the steps
    that its release took after the checkpoint, until it resumes.

    Of a batch of two groups, 0.1.0 kept two completions of the first, so only those are compared.
    """
    kept = defaultdict(list)
    for row in map(json.loads, (folder / "samples.jsonl").read_text().splitlines()):
        if not row.get("group") and ("group" not in row or len(kept[row["step"]]) < 2):
            kept[row["step"]].append(row["prompt"])
    return [row.get("epoch") for row in metrics_of(folder)], kept


@pytest.mark.parametrize("name", ["grpo", "sft", "lora", "retriever"])
def test_checkpoint_resumes_with_its_optimiser_and_its_place_in_the_data(samples, name):
    before, trainer = metrics_of(folder := Path(name)), retriever_train if name == "retriever" else train
    places = places_in_the_data(folder)
    run_here(trainer.train, folder, load_run(folder).to_json(), 2)
    assert_resumed(folder, before)
    assert places_in_the_data(folder) == places
    if trainer is train:
        assert_weights_went_on_from_step_2(folder)


@pytest.mark.acceptance
def test_sharded_checkpoint_resumes_on_two_pods(samples):
    before, places = metrics_of(folder := Path("sharded")), places_in_the_data(Path("sharded"))
    document = stored(folder / "run.json") | {"metadata": {"name": "tiny"}}
    del document["status"]
    done = grpo("run", write_manifest(samples, document), "--dir", folder, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(list(folder.glob("checkpoints/step-*4/*/*optim_states.pt"))) == 2
    assert_resumed(folder, before)
    assert places_in_the_data(folder) == places
    assert_weights_went_on_from_step_2(folder)


def score(name):
    spec, folder = load_run(Path(name)).spec, Path(name)
    if name == "retriever":
        return retriever_job.score_step(spec, folder, label="fact_f1", step=2, on_gpu=False)
    return score_step(spec, folder, label="custom", step=2, devices=(), graders=Graders(None, None))


@pytest.mark.parametrize("name", ["grpo", "retriever"])
def test_results_are_taken_as_they_are(samples, name):
    (folder,) = Path(name).glob("benchmarks/*/step-*2")
    files = [stored(folder / "settings.json"), stored(folder / "summary.json")]
    settings, results, summary = ResultsFolder(folder).finished()
    assert is_within(files, [settings.to_json(), summary.to_json()])
    assert len(results) == summary.problem_count == 3
    shutil.rmtree(f"{name}/exports")  # so that nothing can be scored again
    assert score(name).score == summary.score


def test_stored_completions_are_read(samples):
    folder = Path("grpo/benchmarks/custom/step-000000002")
    rows = list(map(json.loads, (folder / "completions.jsonl").read_text().splitlines()))
    assert len(ResultsFolder(folder).resume({row["key"] for row in rows})) == len(rows) == 6


@pytest.mark.parametrize("name", ["grpo", "retriever"])
def test_export_loads_and_can_be_scored(samples, name):
    shutil.rmtree(f"{name}/benchmarks")
    assert score(name).problem_count == 3


def test_retriever_of_the_dot_product_picks_as_it_did_and_trains_on_as_one(samples):
    def picks(column):
        rows = Path("retriever/benchmarks/fact_f1/step-000000002/picks.jsonl").read_text().splitlines()
        return [each for row in map(json.loads, rows) for each in row[column]]

    chosen, values, folder = picks("chosen"), picks("q_values"), Path("retriever")
    losses = [row["loss"] for row in metrics_of(folder)]
    shutil.rmtree("retriever/benchmarks")
    assert len(score("retriever").baselines) == 2
    assert (picks("chosen"), picks("q_values")) == (chosen, pytest.approx(values, rel=1e-5))
    run_here(retriever_train.train, folder, load_run(folder).to_json(), 2)
    assert [row["loss"] for row in metrics_of(folder)] == pytest.approx(losses, rel=1e-4)
    assert "cosine" not in stored(folder / "exports/step-000000004/retriever.json")


def test_run_folder_is_reported(samples):
    (run,) = read_runs([Path("grpo")])
    assert (run.name, run.history.step, list(run.history.scores["custom"])) == ("tiny", 4, [0, 2])
    assert (len(run.starts), sorted(run.samples)) == (1, [1, 2, 3, 4])


@pytest.mark.parametrize("name", ["sft", "lora", "sharded", "retriever"])
def test_folder_of_another_shape_is_reported(samples, name):
    (run,) = read_runs([Path(name)])
    assert (run.history.step, len(run.starts)) == (4, 1)


def test_traces_lose_nothing(samples):
    (file,) = trace_files.by_step(Path("lake")).values()
    rows = list(map(json.loads, gzip.decompress(file.read_bytes()).splitlines()))
    assert len(rows) == 4
    assert is_within(rows, json.loads(json.dumps(list(map(traces.row, traces.read_episodes(file))))))


def test_samples_name_no_folder_of_the_machine_that_wrote_them(samples):
    for file in filter(Path.is_file, samples.rglob("*")):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert not re.search(rb"/(tmp|home|root|work|usr|Users)/", data), file
