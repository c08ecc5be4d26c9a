"""Preflight, sweeps, and runs that build on each other."""

import pytest

from cluster.harness import NODE_IP
from support.hub_standin import WRITE_TOKEN, running_hub
from support.local import condition, distance, eventually, grpo, metrics_of, weights_of
from support.runs import merged, sft_manifest, sweep_manifest

pytestmark = pytest.mark.cluster

ON = {"enabled": True}
FINAL = "exports/step-000000004"


def test_wrong_column_fails_in_preflight_and_no_training_pod_is_made(team):
    team.apply(team.manifest(preflight=ON, dataset={"promptColumn": "promt"}, workers={"gpus": 8}))
    status = team.until_phase("Failed")
    assert condition(status, "Failed")["reason"] == "MissingColumn"
    assert "promptColumn to 'prompt'" in condition(status, "Failed")["message"]
    assert "attempt" not in status
    made = [
        event["involvedObject"]["name"]
        for event in team.get("events")
        if event["reason"] == "SuccessfulCreate"
    ]
    assert [name.split("-")[2] for name in made] == ["check"]
    assert "promt" in grpo("logs", "tiny", "-n", team.name, "-c", "preflight").stdout


def supervised(team, **spec):
    own = team.manifest()["spec"]
    shared = {key: own[key] for key in ("model", "storage", "workers")} | {
        "dataset": {"path": own["dataset"]["path"]}
    }
    return sft_manifest(**merged(shared, spec) | {"name": "tiny"})


@pytest.mark.acceptance
def test_supervised_run_feeds_a_grpo_run_of_the_same_name(team):
    team.add_volume()
    source = {"name": None, "fromRun": {"name": "tiny"}}
    team.apply(team.manifest(model=source, training={"learningRate": 0}, preflight=ON))
    team.until_reason("SourceNotFound")
    sharded = {
        "workers": {"nodes": 2},
        "training": {"sharding": "ZeRO3"},
        "sequences": {"packing": True, "maxTokens": 64},
    }
    team.apply(supervised(team, preflight=ON, **sharded))
    team.until_reason("WaitingForSource")
    status, warm = team.until_phase("Succeeded"), team.get("sft/tiny")["status"]
    assert (status["origin"]["step"], condition(warm, "Checked")["status"]) == (4, "True")
    losses = [row["loss"] for row in metrics_of(team.run_dir(warm))]
    assert losses[-1] < losses[0]
    assert distance(weights_of(team.run_dir(status) / FINAL), weights_of(team.run_dir(warm) / FINAL)) == 0
    assert "LOSS" in team.kubectl("get", "sft").stdout
    assert "grporun/tiny or sftrun/tiny" in grpo("status", "tiny", "-n", team.name).stderr
    assert "Loss" in grpo("status", "sft/tiny", "-n", team.name).stdout


@pytest.mark.acceptance
def test_sweep_of_three_learning_rates_ends_with_a_leaderboard(team):
    for _ in range(2):
        team.add_volume()
    reward = {"name": "format", "pattern": "[a-zA-Z].*"}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "hf"},
        "stringData": {"HF_TOKEN": WRITE_TOKEN},
    }
    with running_hub(NODE_IP) as hub:
        env = [{"name": "HF_ENDPOINT", "value": hub.url}, {"name": "HF_HUB_DISABLE_XET", "value": "1"}]
        run = team.manifest(
            preflight=ON,
            training={"maxSteps": 12, "perDeviceBatchSize": 32},
            rollout={"maxCompletionTokens": 2},
            checkpoints={"every": 12},
            benchmarks=[{"name": "custom", "path": "data/sums-held-out.jsonl", "reward": reward}],
            hub={"repo": "org/tiny", "secretName": "hf", "publisher": {"env": env}},
        )
        team.apply(
            secret, sweep_manifest(run, grid={"training.learningRate": [0, 1e-2, 1e-7]}, maxConcurrent=2)
        )

        def ended():
            assert sum(run.get("status", {}).get("phase") != "Succeeded" for run in team.get("grpo")) <= 2
            status = team.get("sweep/tune").get("status", {})
            assert not any(entry["phase"] == "Failed" for entry in status.get("leaderboard", ())), status
            return status.get("phase") == "Succeeded" and status

        board = eventually(ended, 1200, pause=1)["leaderboard"]
    assert (board[0]["changes"], board[0]["score"] > board[1]["score"] + 0.2) == (
        "training.learningRate=0.01",
        True,
    )
    # A run that has not beaten its starting model has no revision to show.
    assert [entry.get("revision") for entry in board] == [
        f"{entry['run']}-step-000000012" if entry["bestStep"] else None for entry in board
    ]
    assert "3/3" in team.kubectl("get", "sweep").stdout
    print(grpo("status", "tune", "-n", team.name).stdout)


def test_sweep_starts_nothing_while_a_variant_is_invalid_or_a_name_is_taken(team):
    def until(reason):
        return eventually(
            lambda: condition(team.get("sweep/tune").get("status", {}), "Running").get("reason") == reason
        )

    run = team.manifest("tune-1", storage={"className": None, "existingClaim": "absent"})
    team.apply(sweep_manifest(run, grid={"algorithm.generations": [4, 3]}))
    until("InvalidSpec")
    assert not team.get("grpo")
    team.apply(run, sweep_manifest(run, grid={"algorithm.generations": [4, 2]}))
    until("Rejected")
    team.kubectl("delete", "grpo/tune-1")
    until("Sweeping")
    team.kubectl("delete", "sweep/tune")
    eventually(lambda: not team.get("grpo"))


@pytest.mark.acceptance
def test_sharded_run_goes_on_from_another_runs_claim(team):
    spec = {"workers": {"nodes": 2}, "training": {"sharding": "ZeRO3"}}
    team.apply(team.manifest(**spec))
    first = team.until_phase("Succeeded")
    team.add_volume()
    team.apply(team.manifest("next", resumeFrom=first["storage"] | {"step": 2}, preflight=ON, **spec))
    second = team.run_dir(team.until_phase("Succeeded", "next"))
    assert [row["step"] for row in metrics_of(second)] == [3, 4]
    assert distance(weights_of(second / FINAL), weights_of(team.run_dir(first) / FINAL)) == 0
