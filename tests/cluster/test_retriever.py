import json

import pytest

from cluster.harness import NODE_IP
from cluster.inputs import secret
from support.hub_standin import WRITE_TOKEN, contents, download, running_hub
from support.local import eventually
from support.reader_standin import KEY, running_reader
from support.runs import ROOT, merged, retriever_manifest
from support.vllm import BIN, spied_sidecar

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]


def final_status(team):
    eventually(lambda: team.get("retriever/tiny").get("status", {}).get("completionTime"), 600, pause=1)
    status = team.get("retriever/tiny")["status"]
    assert status["phase"] == "Succeeded", json.dumps(status)
    return status


def test_a_retriever_is_trained_scored_and_published(team, tiny_encoder, tmp_path):
    team.share(tiny_encoder)
    shared = {key: team.manifest()["spec"][key] for key in ("storage", "workers")}
    with running_hub(NODE_IP) as hub, running_reader(NODE_IP, key=KEY) as endpoint:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1"}
        env = [*shared["workers"].get("env", ()), *({"name": k, "value": v} for k, v in variables.items())]
        run = retriever_manifest(
            tiny_encoder,
            **shared,
            dataset={"path": "data/employers.jsonl"},
            retrieval={"picks": 4},
            feedback={"source": "Reader"},
            reader={"model": "m", "url": endpoint.url, "secretName": "reader"},
            checkpoints={"every": 4},
            preflight={"enabled": True},
            hub={
                "repo": "tester/tiny",
                "revision": "v1",
                "secretName": "hf",
                "publisher": team.mounts | {"env": env},
            },
            benchmarks=[{"name": "answer_f1", "path": "data/employers-held-out.jsonl"}],
        )
        team.apply(secret("hf", HF_TOKEN=WRITE_TOKEN), secret("reader", READER_API_KEY=KEY), run)
        status = final_status(team)
        files = download(hub, "tester/tiny", "v1-step-000000004", tmp_path / "hub")
    print(team.kubectl("get", "retriever").stdout, json.dumps(status["checkpoints"]))
    start, last = status["checkpoints"]
    assert (last["revision"], status["release"]["revision"]) == ("v1-step-000000004", "v1")
    assert all(0 < entry["benchmarks"][0]["score"] < 1 for entry in (start, last))
    export = contents(team.run_dir(status) / last["path"])
    assert {"model.action.safetensors", "retriever.json"} <= export.keys()
    assert {name: files[name] for name in export} == export
    assert f"| `answer_f1` | {last['benchmarks'][0]['score']:.3f}" in files["README.md"].decode()

    def change(**spec):
        return team.kubectl(
            "apply", "--dry-run=server", "-f-", objects=[merged(run, {"spec": spec})], check=False
        )

    assert "spec.reader.model: " in change(reader={"model": "other"}).stderr
    assert change(reader={"maxConcurrent": 4}).returncode == 0


def test_a_benchmark_job_has_the_reader_as_its_sidecar(team, tiny_encoder, tiny_model):
    source = {"name": "PYTHONPATH", "value": f"{ROOT}/crds:{ROOT}/trainer"}
    sidecar = {"env": [*spied_sidecar()["sidecar"]["env"], source]}
    team.share(tiny_encoder)
    team.share(ROOT)
    team.share(BIN.parent.resolve())
    run = retriever_manifest(
        tiny_encoder,
        **{key: team.manifest()["spec"][key] for key in ("storage", "workers")},
        dataset={"path": "data/employers.jsonl"},
        reader={"model": str(tiny_model), "maxCompletionTokens": 4, "sidecar": sidecar},
        checkpoints={"every": 4},
        benchmarks=[{"name": "answer_em", "path": "data/employers-held-out.jsonl", "limit": 5}],
    )
    team.apply(run)
    status = final_status(team)
    assert [entry["benchmarks"][0].get("score") for entry in status["checkpoints"]] == [0, 0]
    summary = json.loads(
        (team.run_dir(status) / "benchmarks/answer_em/step-000000004/summary.json").read_text()
    )
    assert summary["counts"] == {"truncated": 5}
