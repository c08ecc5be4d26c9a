"""What `grpo run` does with a folder that an earlier start has left."""

import asyncio
import json
import shutil

import pytest

from grpo_api.validation import InvalidRun, parse_run
from grpo_operator.local.folders import load_run
from grpo_operator.local.runner import Place, run_here
from support.runs import ROOT, merged


@pytest.fixture
def folder(tmp_path):
    """A released run that has saved, exported and scored step 2."""
    shutil.copytree(ROOT / "tests/formats/0.1.0", tmp_path, dirs_exist_ok=True)
    return tmp_path / "grpo"


def set_status(folder, **status):
    stored = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(stored | {"status": status}))


def start_again(folder, **changes):
    """Stops before any pod starts. Returns the status, and the messages by reason."""
    document = merged(load_run(folder).to_json(), {"spec": changes, "status": None})
    place, events, stop = Place(folder, folder.parent, folder.parent, {}, []), [], asyncio.Event()
    stop.set()
    started = run_here(parse_run(document, "test"), place, stop, on_status=print, on_event=events.append)
    return asyncio.run(started), {event.reason: event.message for event in events}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("phase", ["Succeeded", "Failed", "Pending"])
@pytest.mark.parametrize("removed", [["checkpoints"], ["checkpoints", "exports"]])
def test_results_of_one_spec_never_pass_to_another(folder, phase, removed):
    set_status(folder, phase=phase)
    for name in removed:
        shutil.rmtree(folder / name)
    before = contents(folder)
    with pytest.raises(InvalidRun, match=r"spec\.training: cannot change.*another --dir"):
        start_again(folder, training={"learningRate": 0.5})
    assert contents(folder) == before


def test_finished_run_keeps_the_spec_that_made_its_results(folder):
    set_status(folder, phase="Succeeded")
    before = load_run(folder).spec
    status, told = start_again(folder, update={"packed": False})
    assert (status.phase, load_run(folder).spec) == ("Succeeded", before)
    assert "spec.update has no effect." in told["FinishedEarlier"]


def test_run_that_never_saved_starts_over_and_its_old_scores_are_set_aside(folder):
    set_status(
        folder, phase="Failed", checkpoints=[{"step": 0, "benchmarks": [{"name": "custom", "score": 1}]}]
    )
    for name in ("checkpoints", "exports", "benchmarks/custom/step-000000002"):
        shutil.rmtree(folder / name)
    (folder / "exported.json").unlink()
    old = {name: (folder / name).read_bytes() for name in ("metrics.jsonl", "spec.json")}
    status, told = start_again(folder, model={"name": "another"})
    (aside,) = folder.glob("earlier/*")
    assert (status.checkpoints, (folder / "benchmarks").exists(), str(aside) in told["StartingOver"]) == (
        [],
        False,
        True,
    )
    assert {name: (aside / name).read_bytes() for name in old} == old
    assert (aside / "benchmarks/custom/step-000000000/summary.json").exists()
