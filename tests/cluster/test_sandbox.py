import json
import re
import shutil

import pyarrow.parquet
import pytest
import yaml

from cluster.routers import ROUTERS, gauge_of
from support.local import eventually, grpo, metrics_of, write_manifest
from support.runs import ROOT
from support.tiny_model import write_tiny_model

pytestmark = pytest.mark.cluster

# Each is slow, so that a router is busy when it goes, and each differs, so that none is cached.
PROGRAMS = {
    f"```python\nimport time\ntime.sleep(1)  # {n}\nprint(int(input()) {'+-'[n % 2]} 1)\n```": float(
        n % 2 == 0
    )
    for n in range(400)
}


def is_busy(pod):
    return gauge_of(pod, "busy_workers") > 0


@pytest.mark.acceptance
def test_router_that_is_deleted_mid_step_changes_no_reward(team, tmp_path):
    model = write_tiny_model(tmp_path / "coder", PROGRAMS)
    rows = [
        {
            "prompt": f"Add 1 to {n}",
            "verification_info": {"test_cases": [{"input": f"{n}", "output": f"{n + 1}"}]},
        }
        for n in range(16)
    ]
    (model / "code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    team.share(model)
    run = team.manifest(
        model={"name": str(model)},
        dataset={"path": str(model / "code.jsonl")},
        rewards=[{"name": "binary_code", "timeoutSeconds": 30}],
        rollout={"maxCompletionTokens": 1},
        sandbox={"replicas": 2, "workers": 1, "resources": {"requests": {"cpu": "100m"}}},
        logging={"completions": True},
    )
    team.apply(run)
    # First with a drain, as an eviction does, and then at once, as a lost node does.
    for step, options in ((1, ["--wait=false"]), (3, ["--grace-period=1"])):
        team.until(lambda status, step=step: status.get("progress", {}).get("step", 0) >= step)
        team.kubectl("rollout", "status", "deployments")
        serving = [pod for pod in team.get(*ROUTERS) if "deletionTimestamp" not in pod["metadata"]]
        assert len(serving) == 2
        victim = eventually(lambda serving=serving: next(filter(is_busy, serving), None), pause=0.05)
        team.kubectl("delete", "pod", victim["metadata"]["name"], *options)

    status = team.until_phase("Succeeded")
    run_dir = team.run_dir(status)
    graded = [
        row for file in run_dir.glob("completions/*") for row in pyarrow.parquet.read_table(file).to_pylist()
    ]
    assert [row["binary_code"] for row in graded] == [
        PROGRAMS.get(row["completion"][0]["content"], 0.0) for row in graded
    ]
    assert (len(graded), {row["binary_code"] for row in graded}) == (32, {0.0, 1.0})
    assert [row["grading/outages"] for row in metrics_of(run_dir)] == [0] * 4
    assert status["attempt"]["number"] == 1
    eventually(lambda: not team.get("deployments,networkpolicies,services,pods", *ROUTERS[1:]))


def test_jail_keeps_its_promises_in_a_restricted_pod(team, tmp_path):
    tools = tmp_path / "tools"
    shutil.copytree(
        ROOT / "tests/sandbox/jail", tools / "sandbox/jail", ignore=shutil.ignore_patterns("__pycache__")
    )
    team.share(tools)
    rendered = grpo(
        "render", write_manifest(tmp_path, team.manifest(rewards=[{"name": "code"}])), "--backend=Job"
    )
    (router,) = (obj for obj in yaml.safe_load_all(rendered.stdout) if obj["kind"] == "Deployment")
    spec = router["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    spec["volumes"] += team.mounts["volumes"]
    spec["containers"] = [
        {
            "name": "tests",
            "image": "localhost/grpo-sandbox:dev",
            "workingDir": str(tools),
            "command": ["python", "-m", "pytest", "-p", "no:cacheprovider", "-rsp", "sandbox/jail"],
            "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}},
            "securityContext": container["securityContext"],
            "volumeMounts": container["volumeMounts"] + team.mounts["volumeMounts"],
        }
    ]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "jail"}}
    team.apply(pod | {"spec": spec | {"restartPolicy": "Never"}})
    eventually(lambda: team.get("pod/jail")["status"]["phase"] in ("Succeeded", "Failed"), 600, pause=1)
    log = team.kubectl("logs", "jail").stdout
    print(log)
    assert team.get("pod/jail")["status"]["phase"] == "Succeeded"
    assert int(re.search(r"(\d+) passed", log)[1]) > 50
    assert container["securityContext"]["readOnlyRootFilesystem"]
    for test in ("test_multiprocessing_works[no-landlock-manager]", "test_a_pytest_file_tests_a_program"):
        assert f"PASSED sandbox/jail/test_multiprocessing.py::{test}" in log
