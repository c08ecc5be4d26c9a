"""`grpo check-gpu` against a stand-in for the API server, which runs the pod's command on small tests."""

import json
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from controller.every_pod import templates
from grpo_api.errors import InputError
from grpo_cli.gpu_check.outcomes import Outcome, is_success
from grpo_cli.gpu_check.pod import pod_for, stand_in_run
from grpo_operator.settings import Settings
from support.local import eventually
from support.runs import make_run

TESTS = """
import os, pytest

@pytest.mark.parametrize("ranks", [1, 2], ids=["1 rank", "2 ranks"])
def test_it_trains(ranks):
    if ranks == 2:
        pytest.skip("needs 2 GPUs")

@pytest.mark.parametrize("name", ["DDP", "ZeRO3"])
def test_it_shards(name):
    assert name == "DDP", "the log:\\nRuntimeError: NCCL is down\\nChildFailedError: rank 0"

def test_it_sleeps():
    pytest.skip("needs 2 GPUs")

def test_the_pod_dies():
    os._exit(137)

def test_never_reached():
    pass
"""
VARIABLES = {"GRPO_GPU_IMAGE": "team/gpu:1", "GRPO_CPU_IMAGE": "team/cpu:1", "GRPO_IMAGE_PULL_SECRETS": "key"}
OPERATOR = {"containers": [{"env": [{"name": name, "value": value} for name, value in VARIABLES.items()]}]}
UNPLACED = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}


class Api(BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def do_POST(self):
        own = self.server
        if own.refusal:
            return self.answer(403, {"message": own.refusal})
        own.pod = pod = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pod["metadata"]["name"], pod["spec"]["nodeName"], pod["status"] = (
            "check",
            "node",
            {"conditions": [UNPLACED]},
        )
        if own.has_node:
            command = [sys.executable, *pod["spec"]["containers"][0]["command"][1:]]
            done = subprocess.run(
                command, cwd=own.folder, capture_output=True, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
            )
            ended = {
                "exitCode": done.returncode,
                "reason": "OOMKilled" if done.returncode == 137 else "Error",
            }
            own.log, own.states = done.stdout + done.stderr, [{"running": {}}] * 2 + [{"terminated": ended}]
        return self.answer(201, pod)

    def do_GET(self):
        own = self.server
        if "/deployments" in self.path:
            return self.answer(200, {"items": [{"spec": {"template": {"spec": OPERATOR}}}]})
        if "/log" in self.path:  # while the pod runs, the stream breaks in the middle of a line
            return self.answer(200, own.log[:-30] if own.states else own.log)
        if own.states:
            statuses = [{"name": "tests", "state": own.states.pop(0)}]
            own.pod["status"] = {
                "phase": "Running" if own.states else "Failed",
                "containerStatuses": statuses,
            }
        own.looks += 1
        return self.answer(200, own.pod)

    def do_DELETE(self):
        self.server.deleted.append(self.path)
        self.answer(200, {})

    def log_message(self, *_):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    (tmp_path / "tests/gpu").mkdir(parents=True)
    (tmp_path / "tests/gpu/test_runs.py").write_text(TESTS)
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        vars(server).update(folder=tmp_path, refusal=None, has_node=True, states=[], deleted=[], looks=0)
        config = {
            "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own", "namespace": "team"}}],
            "clusters": [{"name": "own", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def command(*options):
    return [sys.executable, "-m", "grpo_cli", "check-gpu", *options]


def check(*options):
    return subprocess.run(command(*options), capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_table_accounts_for_every_test_once_though_the_log_breaks_and_the_pod_dies(api):
    done = check("--gpus", "2")
    stream, _, table = done.stdout.partition("\nRESULT   PASSED  TEST\n")
    assert table.splitlines() == [
        "works    1/2     runs: it trains",
        "FAILED   1/2     runs: it shards",
        "                   [ZeRO3] RuntimeError: NCCL is down",
        "skipped  0/1     runs: it sleeps",
        "not run  0/1     runs: the pod dies",
        "not run  0/1     runs: never reached",
        "",
        "2 skipped: needs 2 GPUs",
        "2 passed, 1 failed, 2 skipped, 2 not run.",
        "The pod ran out of memory. Raise it with --set workers.resources.limits.memory=SIZE.",
    ]
    assert [line[:5] for line in stream.splitlines() if line.startswith("[")] == [
        f"[{n}/7]" for n in range(1, 6)
    ]
    assert (done.returncode, api.deleted) == (1, ["/api/v1/namespaces/team/pods/check"])
    spec = api.pod["spec"]
    assert (spec["containers"][0]["image"], spec["imagePullSecrets"]) == ("team/gpu:1", [{"name": "key"}])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("selection", "status", "last"),
    [("trains", 0, "1 passed, 1 skipped."), ("nothing", 1, "-k matches no test.")],
)
def test_chosen_tests_decide_the_exit_status(api, selection, status, last):
    done = check("--cpu", "-k", selection)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, last), done.stderr
    assert api.pod["spec"]["containers"][0]["image"] == "team/cpu:1"


@pytest.mark.slow
def test_pod_without_a_node_is_explained_and_deleted(api):
    api.has_node = False
    done = check("--wait-seconds", "0")
    assert (done.returncode, "Insufficient nvidia.com/gpu" in done.stderr, len(api.deleted)) == (3, True, 1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopped_command_deletes_its_pod(api, number):
    api.has_node = False
    with subprocess.Popen(
        command(), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        eventually(lambda: api.looks)
        process.send_signal(number)
    assert (process.returncode, len(api.deleted)) == (130, 1)


@pytest.mark.slow
def test_refusal_of_the_pod_is_passed_on(api):
    api.refusal = "exceeded quota: gpus"
    done = check()
    assert (done.returncode, done.stderr) == (2, "The cluster refuses: exceeded quota: gpus\n")


def test_pod_is_confined_and_placed_as_a_trainers_is():
    run = stand_in_run(3, ["workers.nodeSelector.pool=h100", "workers.gpuResourceName=example.com/gpu"])
    own = pod_for(run, Settings(), selection="$(HOME)", seconds=60)["spec"]
    workers = {"gpus": 3, "nodeSelector": {"pool": "h100"}, "gpuResourceName": "example.com/gpu"}
    trainer = templates(make_run(workers=workers, algorithm={"generations": 3}))["trainer"]["spec"]
    for field in ("securityContext", "tolerations", "nodeSelector", "automountServiceAccountToken"):
        assert own[field] == trainer[field]
    (main,) = own["containers"]
    assert main["securityContext"] == trainer["containers"][0]["securityContext"]
    assert main["resources"] == {"requests": {"cpu": "3", "memory": "22Gi"}, "limits": {"example.com/gpu": 3}}
    assert (own["activeDeadlineSeconds"], "-k=$$(HOME)" in main["command"]) == (60, True)


@pytest.mark.parametrize("assignment", ["workers.nodes=2", "model.name=a", "workers.image", "workers.env=1"])
def test_setting_that_the_pod_cannot_follow_is_refused(assignment):
    with pytest.raises(InputError, match=r"^--set"):
        stand_in_run(1, [assignment])


def test_skipping_everything_is_no_success():
    assert not is_success([Outcome(test="a", state="skipped", reason="needs 1 GPUs")])
