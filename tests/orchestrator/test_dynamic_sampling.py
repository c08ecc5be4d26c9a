"""Dynamic sampling, and its memory of prompts."""

import json

import pytest

from learner.parity import ROWS
from support.in_process import train_here
from support.local import distance, metrics_of


def train_on(folder, model_dir, useful, attempt=1, **spec):
    folder.mkdir(exist_ok=True)
    rows = [row | {"useful": useful(n)} for n, row in enumerate(ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rewards = [{"name": "custom", "function": "support.own_rewards:by_row"}]
    own = {
        "dataset": {"path": str(folder / "rows.jsonl")},
        "rewards": rewards,
        "training": {"perDeviceBatchSize": 16},
    }
    return train_here(folder / "run", model_dir, attempt, logging={"completions": True}, **own | spec)


def test_dynamic_sampling_fills_the_batch_and_reports_the_reward_of_all_that_it_drew(tmp_path, tiny_model):
    spec = {"algorithm": {"dynamicSampling": {"maxRounds": 20}}}
    final = train_on(tmp_path, tiny_model, lambda n: n % 3 == 0, **spec)
    rows = metrics_of(tmp_path / "run")
    assert {(row["frac_reward_zero_std"], row["update/trained_share"]) for row in rows} == {(0, 1)}
    assert [row["sampling/extra_rounds"] + 1 for row in rows] == [row["batches"] for row in rows]
    for row in rows:
        assert row["reward"] == pytest.approx(0.5 * (1 - row["sampling/equal_groups"]))
    assert min(row["reward"] for row in rows) < 0.4

    for folder in tmp_path.glob("run/*/step-000000004"):
        folder.rename(folder.with_name("lost"))
    (tmp_path / "run/exported.json").unlink()
    assert distance(train_on(tmp_path, tiny_model, lambda n: n % 3 == 0, attempt=2, **spec), final) == 0


def test_dynamic_sampling_gives_up_after_its_rounds(tmp_path, tiny_model):
    train_on(tmp_path, tiny_model, lambda n: False, algorithm={"dynamicSampling": {"maxRounds": 2}})
    assert [row["batches"] for row in metrics_of(tmp_path / "run")] == [3] * 4
    assert {row["frac_reward_zero_std"] for row in metrics_of(tmp_path / "run")} == {1}


REMEMBERING = {
    "algorithm": {"dynamicSampling": {"maxRounds": 1, "memory": {"groups": 1, "chance": 0.05}}},
    "training": {"perDeviceBatchSize": 32, "maxSteps": 12},
    "checkpoints": {"every": 6},
}


@pytest.mark.slow
def test_memory_comes_to_sample_the_prompts_that_teach_and_is_resumed(tmp_path, tiny_model):
    final = train_on(tmp_path, tiny_model, lambda n: n % 3 == 0, **REMEMBERING)
    rows = metrics_of(tmp_path / "run")
    useless = [row["sampling/equal_groups"] for row in rows]
    assert (sum(useless[:2]) / 2 > 0.4, sum(useless[-4:]) / 4 < 0.25) == (True, True)
    assert 28 <= rows[-1]["sampling/prompts_set_aside"] <= 32  # of the 32 that never teach

    for folder in tmp_path.glob("run/*/step-000000012"):
        folder.rename(folder.with_name("lost"))
    (tmp_path / "run/exported.json").unlink()
    assert (
        distance(train_on(tmp_path, tiny_model, lambda n: n % 3 == 0, attempt=2, **REMEMBERING), final) == 0
    )
