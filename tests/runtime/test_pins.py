"""A run is held to the model, data and benchmarks that it started with."""

import json
import shutil

import pytest

from benchmarks.bench import LETTER, sums
from grpo_api import pins
from grpo_api.errors import InputError, Outage
from grpo_trainer import train
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.rows import load_rows
from grpo_trainer.engines.serve import at_pinned_commit
from grpo_trainer.retriever import train as retriever_train
from grpo_trainer.runtime.failures import describe
from grpo_trainer.runtime.pinning import pin_for_benchmark, pin_inputs, with_pins
from support.hub_standin import Commit, Repo, contents, pointed_at_hub
from support.in_process import run_here, train_here
from support.local import distance, metrics_of
from support.runs import (
    EMPLOYERS,
    SUMS,
    make_spec,
    retriever_manifest,
    sft_manifest,
    tiny_manifest,
    write_rows,
)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def mark_as_saved(run_dir):
    (run_dir / "checkpoints/step-000000002").mkdir(parents=True)


def drop_a_row(file):
    file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))


@pytest.fixture
def local(tmp_path):
    """The spec and folder of a run whose inputs are local, and pinned."""
    (model := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "README.md"):
        (model / name).write_text(name)
    data = write_rows(tmp_path / "data.jsonl", sums(4))
    spec = make_spec(model={"name": str(model)}, dataset={"path": str(data)})
    pin_inputs(spec, tmp_path / "run", None)
    return spec, tmp_path / "run"


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("data.jsonl", "{}", r"spec.dataset: .*data.jsonl has other contents.*spec.resumeFrom"),
        (
            "model/model.safetensors",
            "MODEL.SAFETENSORS",
            "spec.model: .*model.safetensors has other contents",
        ),
        ("model/chat_template.jinja", "new", "chat_template.jinja is new. Put it back"),
        ("model/tokenizer.json", None, "tokenizer.json is gone"),
    ],
)
def test_change_to_a_local_input_is_refused_until_it_is_undone(tmp_path, local, file, text, message):
    spec, run_dir = local
    mark_as_saved(run_dir)
    before = contents(tmp_path)
    (tmp_path / file).write_text(text) if text else (tmp_path / file).unlink()
    with pytest.raises(RunFailure, match=message) as caught:
        pin_inputs(spec, run_dir, None)
    failure = describe(caught.value, 0)
    assert (failure.reason, failure.is_retryable) == ("InputChanged", False)
    (tmp_path / file).write_bytes(before[file]) if file in before else (tmp_path / file).unlink()
    pin_inputs(spec, run_dir, None)
    assert contents(tmp_path) == before


def test_files_that_are_not_loaded_may_change(tmp_path, local):
    mark_as_saved(local[1])
    before = pin_inputs(*local, None)
    for name in ("README.md", "notes.py", "results.json", ".tokenizer.json.swp"):
        (tmp_path / "model" / name).write_text("later")
    assert pin_inputs(*local, None) == before


def test_data_may_be_mended_until_the_first_save(tmp_path, local, caplog):
    drop_a_row(tmp_path / "data.jsonl")
    mended = pin_inputs(*local, None)
    assert "data.jsonl has other contents). No stored work rests on it" in caplog.text
    mark_as_saved(local[1])
    assert pin_inputs(*local, None) == mended


def test_folder_of_data_files_is_pinned_whole(tmp_path, local):
    (tmp_path / "set/data").mkdir(parents=True)
    write_rows(tmp_path / "set/data/train-0.jsonl", sums(2))
    spec = make_spec(model=local[0].model.to_json(), dataset={"path": None, "name": str(tmp_path / "set")})
    pin_inputs(spec, run_dir := tmp_path / "other", None)
    mark_as_saved(run_dir)
    write_rows(tmp_path / "set/data/train-1.jsonl", sums(2))
    with pytest.raises(RunFailure, match=r"data/train-1\.jsonl is new"):
        pin_inputs(spec, run_dir, None)


def test_run_that_goes_on_from_another_is_held_to_its_model(tmp_path, local):
    (tmp_path / "model/model.safetensors").write_text("other weights")
    with pytest.raises(RunFailure, match=r"model\.safetensors has other contents"):
        pin_inputs(local[0], tmp_path / "next", local[1])


def test_grpo_run_checks_the_files_of_a_run_that_has_saved(tmp_path, local):
    drop_a_row(tmp_path / "data.jsonl")
    pins.check_files(local[1], tmp_path)
    mark_as_saved(local[1])
    with pytest.raises(InputError, match=r"data\.jsonl has other contents"):
        pins.check_files(local[1], tmp_path)
    (tmp_path / "data.jsonl").unlink()  # a finished run needs it no more
    pins.check_files(local[1], tmp_path)


def test_benchmark_file_may_change_only_until_it_has_a_score(tmp_path):
    file, given = tmp_path / "held-out.jsonl", write_rows(tmp_path / "given.jsonl", [{"completion": "a"}] * 3)
    entry = {"name": "custom", "path": str(file), "reward": LETTER, "completionsPath": str(given)}

    def score(step):
        spec = make_spec(benchmarks=[entry])
        return score_step(spec, tmp_path / "run", label="custom", step=step, devices=(), graders=Graders())

    file.write_text("{broken")
    with pytest.raises(InputError):
        score(0)
    write_rows(file, sums(3))
    first = score(0)
    write_rows(file, sums(4)[1:])
    with pytest.raises(
        RunFailure, match=r"benchmark custom: .*held-out\.jsonl has other contents.*grpo eval"
    ):
        score(2)
    assert score(0) == first


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "tables")
    with pointed_at_hub(monkeypatch, tmp_path) as hub:
        yield hub


def push(repo, files):
    head = repo.branches["main"]
    repo.branches["main"] = Commit(head, "Change", head.files | files)
    return head.id


@pytest.fixture
def on_hub(hub, tmp_path):
    """A run that has saved, after which its model, data and benchmark have all moved on."""
    problems = [{"problem": "1 + 1?", "answer": "2", "solution": "2"}]
    hub.repos |= {
        "org/model": Repo(False, {"config.json": b"{}"}),
        "org/data": Repo(False, {"train.jsonl": as_lines(sums(3))}),
        "HuggingFaceH4/MATH-500": Repo(False, {"test.jsonl": as_lines(problems)}),
    }
    given = write_rows(tmp_path / "given.jsonl", [{"completion": r"\boxed{2}"}])
    benchmarks = [{"name": "math_500", "completionsPath": str(given)}]
    spec = make_spec(dataset={"path": None, "name": "org/data"}, benchmarks=benchmarks)
    pin_inputs(spec, tmp_path / "run", None)
    mark_as_saved(tmp_path / "run")
    first = push(hub.repos["org/model"], {"config.json": b"{ }"})
    push(hub.repos["org/data"], {"train.jsonl": as_lines(sums(5))})
    push(hub.repos["HuggingFaceH4/MATH-500"], {"test.jsonl": as_lines([problems[0] | {"answer": "3"}])})
    return spec, tmp_path / "run", first


def test_later_attempts_and_sidecars_read_the_pinned_commits(on_hub):
    spec, run_dir, first = on_hub
    pinned = with_pins(spec, *pin_inputs(spec, run_dir, None))
    assert (pinned.model.revision, len(load_rows(pinned.dataset)), len(load_rows(spec.dataset))) == (
        first,
        3,
        5,
    )
    command = ["vllm", "serve", "org/model", "--revision=main", "--served-model-name=policy"]
    assert at_pinned_commit(command, run_dir)[3] == f"--revision={first}"
    assert at_pinned_commit(command[:-1], run_dir) == command[:-1]


def test_model_on_the_hub_does_not_stand_in_for_a_folder_of_its_name(tmp_path, local, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree("model", "org/model")
    spec = make_spec(dataset=local[0].dataset.to_json())
    pin_inputs(spec, run_dir := tmp_path / "other", None)
    mark_as_saved(run_dir)
    shutil.rmtree("org")
    hub.repos["org/model"] = Repo(False, {"config.json": b"{}"})
    with pytest.raises(RunFailure, match="it was a local folder, and is commit"):
        pin_inputs(spec, run_dir, None)


def test_benchmark_jobs_read_the_pinned_commits(on_hub):
    spec, run_dir, first = on_hub
    assert (
        pin_for_benchmark(spec, spec.benchmarks[0], run_dir, loads_starting_model=True)[0].model.revision
        == first
    )
    assert score_step(spec, run_dir, label="math_500", step=2, devices=(), graders=Graders()).score == 1


def test_with_no_hub_another_commit_in_the_cache_does_not_pass_for_the_pinned_one(on_hub, monkeypatch):
    spec, run_dir, _ = on_hub
    load_rows(spec.dataset)  # as another run does that shares the cache
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Outage, match="the cache has it at another commit"):
        load_rows(with_pins(spec, *pin_inputs(spec, run_dir, None)).dataset)


@pytest.mark.parametrize(
    "kind", ["GRPORun", *(pytest.param(k, marks=pytest.mark.slow) for k in ("SFTRun", "RetrieverRun"))]
)
def test_run_does_not_resume_once_a_row_is_deleted(tmp_path, tiny_model, tiny_encoder, kind):
    data = tmp_path / "data.jsonl"
    shutil.copy(EMPLOYERS if kind == "RetrieverRun" else SUMS, data)
    spec = {"dataset": {"path": str(data)}, "training": {"maxSteps": 2}, "checkpoints": {"every": 1}}
    document = {
        "GRPORun": tiny_manifest(tiny_model, **spec),
        "SFTRun": sft_manifest(tiny_model, **spec),
        "RetrieverRun": retriever_manifest(tiny_encoder, **spec),
    }[kind]
    trainer, run_dir = (retriever_train if kind == "RetrieverRun" else train).train, tmp_path / "run"
    run_here(trainer, run_dir, document, 1)
    shutil.rmtree(run_dir / "checkpoints/step-000000002")
    drop_a_row(data)
    with pytest.raises(RunFailure, match=r"data\.jsonl has other contents"):
        run_here(trainer, run_dir, document, 2)
    assert len(metrics_of(run_dir)) == 2


@pytest.mark.slow
def test_run_from_the_hub_resumes_to_the_same_weights_after_the_hub_has_moved_on(tmp_path, tiny_model, hub):
    hub.repos |= {
        "org/model": Repo(False, contents(tiny_model)),
        "org/data": Repo(False, {"train.jsonl": SUMS.read_bytes()}),
    }
    spec = {"dataset": {"path": None, "name": "org/data"}, "training": {"lora": {}}}
    calm = train_here(tmp_path / "run", "org/model", **spec)
    progress, pin = (
        json.loads((tmp_path / f"run/{name}.json").read_text()) for name in ("progress", "pins/model")
    )
    assert progress["progress"]["baseCommit"] == pin["commit"]
    for name in ("checkpoints", "exports"):
        shutil.rmtree(tmp_path / f"run/{name}/step-000000004")
    (tmp_path / "run/exported.json").write_text("[2]")
    push(hub.repos["org/model"], {"model.safetensors": b"broken"})
    push(hub.repos["org/data"], {"train.jsonl": as_lines(sums(40))})
    assert distance(train_here(tmp_path / "run", "org/model", attempt=2, **spec), calm) == 0
