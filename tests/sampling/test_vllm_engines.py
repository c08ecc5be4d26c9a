"""Training on this machine through a real vLLM. The two-pod run is among the cluster's tests."""

import os

import pytest

from support.local import condition, distance, grpo, metrics_of, status_of, train, weights_of, write_manifest
from support.runs import tiny_manifest
from support.tiny_model import write_tiny_experts
from support.vllm import BIN, GAP, SYNCED, spied_pool, spied_sidecar, steps_out_of_sync, train_colocated

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, tiny_model):
    """vLLM is slow to start, so one run has both faults."""
    rollout = spied_sidecar(LOSE_SYNC="3", FREEZE_AFTER_SYNC="7") | {"temperature": 0.7}
    document = tiny_manifest(
        tiny_model,
        rollout=rollout,
        training={"lora": {"rank": 4}, "maxSteps": 6},
        stalls={"afterSeconds": 20},
    )
    env = {"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])}
    return train(tmp_path_factory.mktemp("troubled"), document, env=env, exits=1)


def test_lost_sync_is_noticed_and_made_again_before_any_answer(troubled):
    assert (len(metrics_of(troubled)), steps_out_of_sync(metrics_of(troubled))) == (5, [])
    log = "".join(file.read_text() for file in troubled.glob("logs/attempt-1/pod-0/**/*.log"))
    assert "is lost: with the weights of step 2, its log-probabilities" in log


def test_frozen_vllm_is_a_stall_though_its_server_answers(troubled):
    failed = condition(status_of(troubled), "Failed")
    assert (failed["reason"], "rank 0 was generating" in failed["message"]) == ("Stalled", True)


def test_pool_samples_ahead_of_the_update_within_the_bound_and_the_run_learns(tmp_path, tiny_model):
    document = tiny_manifest(
        tiny_model,
        rollout=spied_pool(1) | {"overlap": True, "maxStaleness": 2, "maxCompletionTokens": 2},
        algorithm={"iterations": 2},
        training={"maxSteps": 32, "perDeviceBatchSize": 32},
        checkpoints={"every": 8},
    )
    folder = train(tmp_path, document, env={"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])})
    rows = [row for row in metrics_of(folder) if "reward" in row]
    staleness = [row["sampling/staleness"] for row in rows]
    assert (len(rows), staleness[0], 0 < max(staleness) <= 2 * 2) == (16, 0, True)
    assert steps_out_of_sync([row for row in rows if not row["sampling/staleness"]]) == []
    assert sum(row["reward"] for row in rows[-3:]) / 3 > rows[0]["reward"] + 0.2
    progress = status_of(folder)["progress"]
    assert (0 < progress["trainerWaitShare"] < 1, progress["staleness"]) == (True, max(staleness))


@pytest.mark.acceptance
def test_pool_that_cannot_start_on_this_machine_ends_the_command_with_vllms_error(tmp_path, tiny_model):
    rollout = spied_pool(1)
    rollout["pool"]["args"].append("--no-such-flag")
    file = write_manifest(tmp_path, tiny_manifest(tiny_model, rollout=rollout))
    env = {"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])}
    done = grpo("run", file, "--dir", tmp_path / "run", env=env)
    assert (done.returncode, "unrecognized arguments: --no-such-flag" in done.stderr) == (2, True)
    assert "pool" not in status_of(tmp_path / "run")


CRASHING = """
import os, signal, time

def letter(completions, trainer_state, **_):
    # With overlap, timing decides at which steps there are calls.
    if trainer_state.global_step >= 5 and (os.environ["GRPO_ATTEMPT"], os.environ["RANK"]) == ("1", "1"):
        while not os.path.exists(os.environ["GRPO_RUN_DIR"] + "/checkpoints/step-000000004"):
            time.sleep(0.1)
        os.kill(os.getppid(), signal.SIGKILL)  # the rank that has called it
    return [float(turns[0]["content"][:1].isalpha()) for turns in completions]
"""


@pytest.mark.acceptance
def test_overlap_and_dynamic_sampling_under_deepspeed_go_on_after_a_crash(tmp_path, tiny_model):
    code = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "mine"},
        "data": {"mine.py": CRASHING},
    }
    document = tiny_manifest(
        tiny_model,
        workers={"nodes": 2},
        rewards=[{"name": "custom", "function": "mine:letter", "configMap": "mine"}],
        rollout=spied_sidecar() | {"overlap": True},
        algorithm={"generations": 2, "dynamicSampling": {"maxRounds": 1}},
        training={"maxSteps": 8, "sharding": "ZeRO3", "lora": {"rank": 4}, "perDeviceBatchSize": 3},
        checkpoints={"every": 4},
        restarts={"limit": 1, "backoffSeconds": 0},
    )
    folder = train(tmp_path, code, document, env={"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])})
    rows = metrics_of(folder)
    staleness = [row["sampling/staleness"] for row in rows]
    assert (len(rows), staleness[0], staleness[4], max(staleness)) == (8, 0, 0, 1)
    assert (rows[4]["attempt"], 0 < rows[4][GAP] < SYNCED, max(row[GAP] for row in rows) > SYNCED) == (
        2,
        True,
        True,
    )
    assert any(row["sampling/extra_rounds"] for row in rows)


@pytest.mark.acceptance
def test_one_long_generation_is_no_stall(tmp_path, tiny_model):
    document = tiny_manifest(
        tiny_model,
        rollout=spied_sidecar(CRAWL_SECONDS="30") | {"maxCompletionTokens": 1500},
        training={"maxSteps": 1, "perDeviceBatchSize": 4},
        trainerArgs={"generation_kwargs": {"min_tokens": 1500}},
        stalls={"afterSeconds": 15},
    )
    folder = train(tmp_path, document, env={"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])})
    assert (status_of(folder)["restarts"], metrics_of(folder)[0]["time/generating"] > 15) == (0, True)


@pytest.mark.acceptance
def test_colocated_vllm_trains(tmp_path, tiny_model):
    train_colocated(tmp_path, tiny_manifest(tiny_model, rollout={"engine": "Colocated"}))
    # In 16 bits, which vLLM would choose by itself, rounding alone gives 6e-4. A lost sync gives 8e-2.
    assert steps_out_of_sync(metrics_of(tmp_path / "run"), limit=5e-5) == []
    assert distance(weights_of(tmp_path / "run/exports/step-000000004"), weights_of(tiny_model)) > 1e-3


@pytest.mark.acceptance
@pytest.mark.parametrize("engine", ["Colocated", "Sidecar"])
def test_vllm_gets_the_weights_of_experts(tmp_path, engine):
    experts, env = (
        write_tiny_experts(tmp_path / "model"),
        {"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])},
    )
    if engine == "Sidecar":
        folder = train(tmp_path, tiny_manifest(experts, rollout=spied_sidecar()), env=env)
    else:
        folder = train_colocated(tmp_path, tiny_manifest(experts, rollout={"engine": engine}))
    rows = metrics_of(folder)
    assert (sum(row[GAP] > 0 for row in rows) > 1, steps_out_of_sync(rows)) == (True, [])
