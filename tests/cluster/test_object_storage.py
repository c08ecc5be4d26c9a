import json
import signal

import pytest

from cluster.harness import NODE_IP, restart_operator
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.run_store import RunStore
from support.hub_standin import WRITE_TOKEN, download, running_hub
from support.local import condition, eventually
from support.s3_server import BUCKET, S3Server

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

REPO = "tester/tiny"
LETTERS = {"name": "format", "pattern": "[a-zA-Z].*"}
_HOLDING = """
import os, time

def reward(completions, trainer_state=None, **_):
    if os.environ.get("GRPO_ATTEMPT") == "1" and trainer_state.global_step == 3:
        time.sleep(3600)
    return [float(turns[0]["content"][:1].isalpha()) for turns in completions]
"""
HOLDING = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "hold"},
    "data": {"hold.py": _HOLDING},
}


@pytest.fixture
def s3(operator, tmp_path_factory):
    """On the node's address, which exists only in the cluster's own network namespace."""
    with S3Server(tmp_path_factory.mktemp("s3"), NODE_IP) as server:
        yield server


def stored_run(team, name="tiny", storage=(), **spec):
    run = team.manifest(name, preflight={"enabled": True}, **spec)
    run["spec"]["storage"] = {"url": f"s3://{BUCKET}/team", "secretName": "s3", **dict(storage)}
    return run


def test_two_pods_resume_publish_and_are_benchmarked_with_no_claim_and_leave_nothing(team, s3, tmp_path):
    hf = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "hf"}}
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "trainer"}}
    with running_hub(NODE_IP) as hub:
        run = stored_run(
            team,
            storage={"whenDeleted": "Delete", "serviceAccountName": "trainer"},
            workers={"nodes": 2},
            rewards=[
                {"name": "custom", "function": "hold:reward", "configMap": "hold", "timeoutSeconds": 3600}
            ],
            checkpoints={"every": 2, "keep": 1},
            restarts={"limit": 1, "backoffSeconds": 0},
            hub={"repo": REPO, "secretName": "hf"},
            benchmarks=[
                {"name": "custom", "path": "data/sums-held-out.jsonl", "reward": LETTERS, "limit": 4}
            ],
        )
        to_hub = [{"name": "HF_ENDPOINT", "value": hub.url}, {"name": "HF_HUB_DISABLE_XET", "value": "1"}]
        run["spec"]["hub"]["publisher"] = {"env": to_hub}
        team.apply(s3.secret(), hf | {"stringData": {"HF_TOKEN": WRITE_TOKEN}}, account, HOLDING, run)
        status = team.until(lambda s: s.get("attempt"), seconds=900)
        store = RunStore(status["storage"]["url"], tmp_path / "copy", Access(s3.env, wait_seconds=60))
        eventually(lambda: store.index().checkpoints, 900)
        team.signal(1, signal.SIGKILL)
        status = team.until_phase("Succeeded", seconds=1800)
        published = download(hub, REPO, "main", tmp_path / "published")
    # The only claim is the test's own, which brings the model.
    assert [claim["metadata"]["name"] for claim in team.get("pvc")] == [
        v["name"] for v in team.mounts["volumes"]
    ]
    scored = [entry["step"] for entry in status["checkpoints"] if "score" in entry["benchmarks"][0]]
    assert (scored, status["attempt"]["number"], store.index().checkpoints[4]) == ([0, 2, 4], 2, 2)
    store.fetch_export(4)
    assert (
        published["model.safetensors"]
        == (store.root / "exports/step-000000004/model.safetensors").read_bytes()
    )
    starts = map(json.loads, store.bucket.read("attempts.jsonl")[0].splitlines())
    assert [start["resumedStep"] for start in starts] == [0, 2]
    shown = team.kubectl("get", "grpo,jobs,pods,configmaps,events", "-ojson").stdout
    assert s3.env["AWS_SECRET_ACCESS_KEY"] not in shown

    restart_operator()
    assert "index.json" in store.bucket.sizes()
    team.kubectl("delete", "grpo", "tiny")
    eventually(lambda: not store.bucket.sizes(), 300)
    eventually(lambda: [job["status"].get("succeeded") for job in team.get("jobs")] == [1])


def test_secret_that_is_wrong_or_missing_fails_the_run_before_any_attempt(team, s3):
    team.apply(s3.secret(AWS_SECRET_ACCESS_KEY="wrong-0123456789"), stored_run(team))
    team.apply(stored_run(team, "other", storage={"secretName": "missing"}))
    for name, words in (("tiny", "SignatureDoesNotMatch"), ("other", "found in Secret missing")):
        status = team.until_phase("Failed", name)
        failed = condition(status, "Failed")
        assert (failed["reason"], words in failed["message"], status.get("attempt")) == (
            "StorageDenied",
            True,
            None,
        )
