import pytest

from support.hub_standin import WRITE_TOKEN, Repo, contents, download, running_hub
from support.local import grpo, status_of, train
from support.runs import ROOT, SUMS, tiny_manifest


@pytest.mark.slow
def test_run_reads_data_from_the_hub_and_publishes_scores_and_tags_its_best(tmp_path, tiny_model):
    letters = {"name": "format", "pattern": "[a-zA-Z].*"}
    held_out = {"name": "custom", "path": str(ROOT / "examples/data/sums-held-out.jsonl"), "reward": letters}
    document = tiny_manifest(
        tiny_model,
        training={"maxSteps": 12, "perDeviceBatchSize": 32},
        checkpoints={"every": 12},
        hub={"repo": "team/tiny"},
        benchmarks=[held_out | {"samples": 4, "temperature": 1}],
    )
    document["spec"]["dataset"] = {"name": "team/sums"}
    with running_hub() as hub:
        hub.repos["team/sums"] = Repo(private=True, files={"train.jsonl": SUMS.read_bytes()})
        run_dir = train(tmp_path, document, env={"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN})
        status = status_of(run_dir)
        best = status["best"]
        files, export = (
            download(hub, "team/tiny", "main-best", tmp_path / "best"),
            run_dir / f"exports/step-{best['step']:09d}",
        )
    assert (best["beyondNoise"], status["release"]["bestTag"]) == (True, "main-best")
    assert files["model.safetensors"] == contents(export)["model.safetensors"]
    assert [entry["step"] for entry in status["checkpoints"] if entry["benchmarks"]] == [0, 12]
    shown = grpo("status", run_dir).stdout
    assert ("main-step-000000012" in shown, "): better." in " ".join(shown.split())) == (True, True)


@pytest.mark.acceptance
def test_unscored_exports_are_kept_and_the_same_command_scores_them(tmp_path, tiny_model):
    path = tmp_path / "late.jsonl"
    held_out = {
        "name": "custom",
        "path": str(path),
        "reward": {"name": "format", "pattern": ".*"},
        "limit": 4,
    }
    document = tiny_manifest(tiny_model, checkpoints={"every": 2, "keep": 1}, benchmarks=[held_out])
    run_dir = train(tmp_path, document)
    assert (len(list((run_dir / "exports").iterdir())), status_of(run_dir)["failedBenchmarks"]) == (2, 3)
    path.write_bytes(SUMS.read_bytes())
    status = status_of(train(tmp_path, document))
    scores = [entry["benchmarks"][0] for entry in status["checkpoints"]]
    assert [(each["problems"], each["problemsInTraining"]) for each in scores] == [(4, 4)] * 3
    assert (status["failedBenchmarks"], status["best"]["step"], scores[2]["verdict"]) == (0, 0, "Unclear")
    assert "the starting model" in " ".join(grpo("status", run_dir).stdout.split())


@pytest.mark.acceptance
def test_run_publishes_only_its_last_model_and_keeps_the_users_readme(tmp_path, tiny_model):
    options = {"repo": "team/tiny", "publish": "BestAndLast"}
    document = tiny_manifest(tiny_model, checkpoints={"every": 1, "keep": 1}, hub=options)
    with running_hub() as hub:
        repo = hub.repos["team/tiny"] = Repo(private=True, files={"README.md": b"Mine"})
        run_dir = train(tmp_path, document, env={"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN})
    assert set(repo.branches) == {"main", "main-step-000000004"}
    (export,) = (run_dir / "exports").iterdir()
    files = repo.branches["main"].files
    assert (files["README.md"], files["model.safetensors"]) == (
        b"Mine",
        contents(export)["model.safetensors"],
    )
