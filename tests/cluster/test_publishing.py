import pytest

from cluster.harness import NODE_IP, restart_operator
from cluster.inputs import data_folder
from support.hub_standin import WRITE_TOKEN, contents, download, running_hub
from support.local import condition, eventually

pytestmark = pytest.mark.cluster

REPO = "team/tiny"


@pytest.mark.acceptance
def test_revisions_and_scores_arrive_though_the_hub_is_down_for_all_of_training(team, tmp_path):
    team.share(data := data_folder(tmp_path / "data"))
    brief = {"samples": 1, "maxCompletionTokens": 8}
    benchmarks = [
        {"name": "math_500", "path": f"{data}/math.jsonl", **brief},
        {"name": "lcb", "path": f"{data}/lcb.jsonl", **brief},
        {
            "name": "lcb",
            "alias": "given",
            "path": f"{data}/lcb.jsonl",
            "completionsPath": f"{data}/programs.jsonl",
        },
    ]
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "hf"},
        "stringData": {"HF_TOKEN": WRITE_TOKEN},
    }
    with running_hub(NODE_IP) as hub:
        hub.is_down = True
        run = team.manifest(
            checkpoints={"every": 2, "keep": 1},
            restarts={"backoffSeconds": 2},
            hub={"repo": REPO, "revision": "v1", "secretName": "hf"},
            benchmarks=benchmarks,
            evaluation={"maxConcurrent": 2, "bestBy": "given"},
            sandbox={"replicas": 1, "workers": 1, "resources": {"requests": {"cpu": "100m"}}},
        )
        workers = run["spec"]["workers"]
        env = [
            *workers.get("env", ()),
            {"name": "HF_ENDPOINT", "value": hub.url},
            {"name": "HF_HUB_DISABLE_XET", "value": "1"},
        ]
        run["spec"]["hub"]["publisher"] = team.mounts | {"env": env}
        team.apply(secret, run)

        status = team.until(
            lambda s: (
                s.get("phase") == "Finishing" and condition(s, "Published")["reason"] == "HubUnavailable"
            )
        )
        assert team.get("pvc", status["storage"]["claimName"])["spec"]["accessModes"] == ["ReadWriteOnce"]
        exports = {step: contents(team.run_dir(status) / f"exports/step-{step:09d}") for step in (2, 4)}
        restart_operator()
        hub.is_down = False
        status = team.until_phase("Succeeded")

        for step, revision in ((2, "v1-step-000000002"), (4, "v1-step-000000004"), (4, "v1")):
            files = download(hub, REPO, revision, tmp_path / revision)
            assert "model.safetensors" in exports[step]
            assert {name: files[name] for name in exports[step]} == exports[step]
            assert b"| `given` | 1.000" in files["README.md"]
        branches = hub.repos[REPO].branches
    assert [entry.get("commit") for entry in status["checkpoints"][1:]] == [
        branches[entry["revision"]].id for entry in status["checkpoints"][1:]
    ]
    scores = {e["step"]: {b["name"]: b.get("score") for b in e["benchmarks"]} for e in status["checkpoints"]}
    assert scores == {step: {"math_500": 0, "lcb": 0, "given": 1} for step in (0, 2, 4)}
    assert (status["best"]["step"], status["best"]["beyondNoise"], hub.repos[REPO].tags) == (0, False, {})
    assert "0 (last +0.000 unclear)" in team.kubectl("get", "grpo").stdout

    created = [
        e["involvedObject"]["name"]
        for e in team.get("events")
        if e["reason"] == "SuccessfulCreate"
        for _ in range(e["count"])
    ]
    assert len([name for name in created if name.split("-")[2] in ("b0", "b1", "b2")]) == 9
    assert WRITE_TOKEN not in team.kubectl("get", "grpo,configmaps,events", "-ojson").stdout
    eventually(
        lambda: (
            not team.get("jobs,deployments,configmaps", "-l", "app.kubernetes.io/component in (job,sandbox)")
        )
    )
