"""Where the pods of a run keep what they compile."""

import pytest

from controller.every_pod import roles
from grpo_operator.backends.job import JOB_INDEX
from grpo_operator.local.containers import expand, launch
from grpo_operator.resources import storage
from grpo_operator.resources.workloads import attempt_objects
from grpo_operator.settings import Settings
from support.runs import make_run

CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")
REPLICA = "metadata.labels['training.kubeflow.org/replica-{}']"
INDEXED = [{f"metadata.annotations['{JOB_INDEX}']": index} for index in "01"]
PODS = {
    "Job": INDEXED,
    "JobSet": INDEXED,
    "PyTorchJob": [
        {REPLICA.format("type"): role, REPLICA.format("index"): "0"} for role in ("master", "worker")
    ],
}


def containers(run, attempt=1, backend="Job"):
    first, *_ = roles(attempt_objects(run, attempt, backend, Settings())[-1]).values()
    pod = first["template"]["spec"]
    return [*pod["containers"], *pod.get("initContainers", ())]


def caches(container, fields):
    """As the kubelet works them out, for a pod with these fields."""
    found = {}
    for item in container["env"]:
        path = item.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        found[item["name"]] = fields.get(path, "") if path else expand(item.get("value", ""), found)
    return [found[name] for name in CACHES]


@pytest.mark.parametrize("backend", PODS)
def test_each_container_finds_its_own_caches_again_in_the_runs_folder(backend):
    run = make_run(workers={"nodes": 2, "gpus": 2}, storage={"modelCacheClaim": "shared"})
    first, second = (
        [
            path
            for fields in PODS[backend]
            for container in containers(run, attempt, backend)
            for path in caches(container, fields)
        ]
        for attempt in (1, 2)
    )
    assert (first, len(set(first))) == (second, 2 * 2 * len(CACHES))
    assert all(path.startswith(f"{storage.run_dir(run)}/") and "$" not in path for path in first)


def test_users_own_place_wins():
    run = make_run(workers={"gpus": 1, "env": [{"name": "VLLM_CACHE_ROOT", "value": "/tmp/vllm"}]})
    assert [caches(container, {})[0] for container in containers(run)] == ["/tmp/vllm"] * 2


def test_run_on_this_machine_keeps_the_users_caches(tmp_path):
    trainer, _ = containers(make_run(workers={"gpus": 1}))
    volumes = {mount["name"]: tmp_path for mount in trainer["volumeMounts"]}
    shell = {"PATH": "/usr/bin", "TRITON_CACHE_DIR": "/mine"}
    env = launch(trainer, shell=shell, overrides={}, volumes=volumes, look_up=lambda _: None).env
    assert [env.get(name) for name in CACHES] == [None, "/mine", None, None]
