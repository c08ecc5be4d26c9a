import json
import math
import shutil

import pytest

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.run_folder import RunFolder, Superseded
from support.runs import make_spec

SPEC = make_spec(checkpoints={"keep": 2})


def stage(folder, step):
    staged = folder.staging / f"checkpoint-{step}"
    (staged / "export").mkdir(parents=True)
    (staged / "optimizer.pt").write_text(f"state {step}")
    (staged / "export/model.safetensors").write_text(f"weights {step}")
    return staged


def trained(root, *steps, spec=SPEC):
    folder = RunFolder(root, 1, spec)
    folder.take_over()
    for step in steps:
        folder.log_metrics(step, {"loss": math.nan})
        folder.commit(stage(folder, step), step, 100)
    return folder


def names(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def test_only_the_newest_saves_are_kept(tmp_path):
    trained(tmp_path, 1, 2, 3)
    assert (
        names(tmp_path / "checkpoints") == names(tmp_path / "exports") == ["step-000000002", "step-000000003"]
    )


def test_unfinished_save_is_cleared_and_its_metrics_forgotten(tmp_path):
    first = trained(tmp_path, 1)
    first.log_metrics(2, {"loss": 1.0})
    half = stage(first, 2)
    assert RunFolder(tmp_path, 2, SPEC).take_over().step == 1
    assert not half.exists()
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {"step": 1, "loss": None}


@pytest.mark.parametrize("file", ["optimizer.pt", "complete.json"])
def test_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, file):
    trained(tmp_path, 1, 2)
    (tmp_path / "checkpoints/step-000000002" / file).write_text("")
    assert RunFolder(tmp_path, 2, SPEC).take_over().step == 1


def test_old_attempt_that_wakes_up_cannot_save(tmp_path):
    old = trained(tmp_path, 1)
    RunFolder(tmp_path, 2, SPEC).take_over()
    with pytest.raises(Superseded):
        old.commit(stage(old, 2), 2, 100)
    assert names(tmp_path / "checkpoints") == ["step-000000001"]


def test_export_never_changes_even_if_its_step_is_trained_again(tmp_path):
    trained(tmp_path, 1, 2)
    (tmp_path / "checkpoints/step-000000002/optimizer.pt").unlink()
    again = RunFolder(tmp_path, 2, SPEC)
    again.take_over()
    (stage(again, 2) / "export/model.safetensors").write_text("other weights")
    again.commit(again.staging / "checkpoint-2", 2, 100)
    assert (tmp_path / "exports/step-000000002/model.safetensors").read_text() == "weights 2"


def test_trainer_removes_no_export_that_a_job_may_need(tmp_path):
    folder = trained(tmp_path, 1, 2, 3, 4, spec=make_spec(checkpoints={"keep": 1}, hub={"repo": "a/b"}))
    assert (names(tmp_path / "checkpoints"), folder.exports.present()) == (["step-000000004"], [1, 2, 3, 4])
    folder.exports.prune(through=3, spared=[2])
    assert (folder.exports.present(), folder.exports.ever()) == ([2, 4], [1, 2, 3, 4])


def test_checkpoint_of_other_training_is_not_resumed(tmp_path):
    trained(tmp_path, 1)
    with pytest.raises(RunFailure, match=r"spec\.algorithm changed"):
        RunFolder(tmp_path, 2, make_spec(algorithm={"beta": 0.1})).take_over()


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "attempt"
    }


def test_run_whose_checkpoints_are_all_damaged_fails_keeps_everything_and_can_be_restored(tmp_path):
    trained(tmp_path, 1, 2)
    (tmp_path / "checkpoints/step-000000001/complete.json").unlink()
    (tmp_path / "checkpoints/step-000000002/optimizer.pt").write_text("")
    before = contents(tmp_path)
    message = (
        "optimizer.pt has 0 bytes, not 7; step-000000001: complete.json is missing.*exports/step-000000002"
    )
    for attempt in (2, 3):
        with pytest.raises(RunFailure, match=message) as caught:
            RunFolder(tmp_path, attempt, SPEC).take_over()
    assert (caught.value.reason, contents(tmp_path)) == ("CheckpointDamaged", before)
    (tmp_path / "checkpoints/step-000000002/optimizer.pt").write_text("state 2")
    assert RunFolder(tmp_path, 4, SPEC).take_over().step == 2


@pytest.mark.parametrize("removed", [["checkpoints"], ["checkpoints", "exports"]])
def test_run_whose_checkpoints_were_removed_does_not_start_again(tmp_path, removed):
    trained(tmp_path, 1, 2)
    for name in removed:
        shutil.rmtree(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(RunFailure, match="has saved, but") as caught:
        RunFolder(tmp_path, 2, SPEC).take_over()
    assert (caught.value.reason, contents(tmp_path)) == ("CheckpointNotFound", before)


def test_run_that_crashed_before_its_first_save_starts_again(tmp_path):
    first = trained(tmp_path)
    first.log_metrics(1, {"loss": 1.0})
    stage(first, 1)
    assert RunFolder(tmp_path, 2, SPEC).take_over() is None
