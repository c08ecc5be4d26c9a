"""Taints, quotas, service meshes, volumes that ignore fsGroup, and the kubelet's limit on messages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.every_pod import containers, templates
from controller.gpu_runs import EVERYTHING, HUB, every_run
from controller.world import NOON, World
from grpo_api.findings import Finding
from grpo_api.preflight import Check
from grpo_api.reports import Failure, ProgressReport, Result
from grpo_api.series import pack
from grpo_api.status import Progress
from support.runs import make_run

GPU_TAINT = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
SPOT = {"key": "spot", "operator": "Exists"}


every_backend = pytest.mark.parametrize("backend", ["Job", "JobSet", "PyTorchJob"])


def tolerations(run, backend="Job"):
    return {name: pod["spec"].get("tolerations", []) for name, pod in templates(run, backend).items()}


@every_run
@every_backend
def test_every_pod_of_a_run_with_gpus_tolerates_their_taint(run, backend):
    assert {name: found for name, found in tolerations(run, backend).items() if found != [GPU_TAINT]} == {}


def test_taint_is_that_of_the_runs_own_gpus_and_a_run_with_none_stays_off_them():
    run = make_run(**EVERYTHING, workers={"gpus": 1, "gpuResourceName": "amd.com/gpu"})
    assert {each["key"] for found in tolerations(run).values() for each in found} == {"amd.com/gpu"}
    assert not any(tolerations(make_run(**EVERYTHING)).values())


def test_workers_tolerations_reach_every_pod_that_has_none_of_its_own():
    workers = {"gpus": 1, "tolerations": [SPOT, GPU_TAINT]}
    found = tolerations(make_run(**EVERYTHING, workers=workers))
    assert found.keys() == {"router", "trainer", "hub", "check", "benchmark-0", "publish", "tidy"}
    assert all(each == [SPOT, GPU_TAINT] for each in found.values())
    own = tolerations(make_run(**EVERYTHING, workers=workers, sandbox={"tolerations": []}))
    assert own["router"] == [GPU_TAINT]


def without_requests(run, backend="Job"):
    """Kubernetes takes a limit as the request where there is none."""
    return [
        (name, container["name"], resource)
        for name, pod in templates(run, backend).items()
        for container in containers(pod)
        for resource in ("cpu", "memory")
        if not any(resource in amounts for amounts in container.get("resources", {}).values())
    ]


@every_run
@every_backend
def test_every_container_requests_cpu_and_memory(run, backend):
    assert without_requests(run, backend) == []


@pytest.mark.parametrize("own", [{}, {"requests": {"cpu": 2}}, {"limits": {"rdma/ib": 1}}])
def test_resources_that_name_only_some_still_get_the_other_requests(own):
    options = {"resources": own}
    pods = dict.fromkeys(("workers", "preflight", "evaluation", "sandbox"), options)
    spec = EVERYTHING | pods | {"hub": HUB | {"publisher": options}}
    assert without_requests(make_run(**spec, rollout={"engine": "Sidecar", "sidecar": options})) == []


def test_default_request_replaces_none_that_a_limit_implies_and_sets_no_limit():
    (trainer,) = containers(templates(make_run(workers={"resources": {"limits": {"cpu": "50m"}}}))["trainer"])
    assert trainer["resources"] == {"requests": {"memory": "1Gi"}, "limits": {"cpu": "50m"}}


def test_default_request_does_not_hold_torch_to_one_thread():
    (trainer,) = containers(templates(make_run())["trainer"])
    assert "OMP_NUM_THREADS" not in [variable["name"] for variable in trainer["env"]]


def test_job_whose_pod_is_refused_says_so():
    world = World(preflight={"enabled": True}).settle()
    assert world.reason == "Checking"
    assert world.wait(60).reason == "WaitingForPods"
    assert "ResourceQuota" in world.status.condition("Running").message


@every_run
def test_every_pod_opts_out_of_service_meshes(run):
    for pod in templates(run, "PyTorchJob").values():
        labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
        assert (labels["sidecar.istio.io/inject"], labels["istio.io/dataplane-mode"]) == ("false", "none")
        assert annotations["linkerd.io/inject"] == "disabled"


@pytest.mark.parametrize("where", ["labels", "annotations"])
def test_user_can_ask_for_the_mesh(where):
    asked = {"sidecar.istio.io/inject": "true"}
    metadata = templates(make_run(workers={where: asked}))["trainer"]["metadata"]
    # Istio reads the label first.
    assert (metadata["annotations"] | metadata["labels"])["sidecar.istio.io/inject"] == "true"


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("PermissionError: [Errno 13] Permission denied: '/grpo/volume/demo-1111'", "VolumeNotWritable"),
        ("OSError: [Errno 30] Read-only file system: '/grpo/cache/hub'", "VolumeNotWritable"),
        ("OSError: [Errno 30] Read-only file system: '/opt/venv/cache'", "Crashed"),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/grpo/volume/x'", "Crashed"),
    ],
)
def test_crash_on_a_volume_that_cannot_be_written_names_the_fix(error, reason):
    world = World()
    world.end(world.start()[0], 1, f"Traceback (most recent call last):\n{error}\n")
    interruption = world.settle().status.last_interruption
    assert (interruption.reason, error.split(": ", 1)[1] in interruption.message) == (reason, True)
    assert ("workers.podSecurityContext" in interruption.message) == (reason != "Crashed")


@every_run
@every_backend
def test_result_fits_the_kubelets_share_though_webhooks_add_two_containers(run, backend):
    for name, pod in templates(run, backend).items():
        count = len(containers(pod)) + 2 + (name == "worker")  # Kubeflow's controller adds one
        variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
        assert int(variables["GRPO_RESULT_BYTES"]) == min(4096, 12288 // count), name


def large_report(text="x"):
    steps = [n * n for n in range(1, 65)]
    progress = Progress(
        step=10, total_steps=10, waiting=text * 2048, metrics={f"{text * 90}{n}": 0.5 for n in range(64)}
    )
    findings = [Finding(reason="NotImproving", message=text * 300)] * 16
    return ProgressReport(
        attempt=1, progress=progress, findings=findings, exports=steps, exported=pack(steps)
    )


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(st.integers(2048, 4096), st.sampled_from(["x", "漢", "🙂", "\x1b", '"']))
def test_result_of_any_text_fits_and_keeps_the_cause_and_the_exports(limit, text):
    report = large_report(text)
    failure = Failure(reason="Crashed", message=text * 2000 + "cause", is_retryable=True, rank=1, time=NOON)
    failed, done = (Result(failure=each, report=report).encode(limit) for each in (failure, None))
    assert max(len(failed), len(done)) <= limit
    assert Result.model_validate_json(failed).failure.message.endswith("cause")
    assert Result.model_validate_json(done).report.exports == report.exports


@pytest.mark.parametrize("kept", [400, 1024, 1755, -1])
def test_finished_run_succeeds_though_the_kubelet_has_cut_its_result(kept):
    world = World(restarts={"limit": 0})
    (pod,) = world.start()
    report, world.report = world.progress(10, exports=[5, 10], metrics=large_report().progress.metrics), None
    world.end(pod, 0, Result(report=report).encode()[:kept].decode())
    pod["owner"]["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    status = world.settle().status
    assert (status.phase, [entry.step for entry in status.checkpoints]) == ("Succeeded", [5, 10])


def test_result_that_is_cut_is_never_taken_for_a_success():
    failure = Failure(reason="Diverged", message="x" * 80, is_retryable=False, rank=0, time=NOON)
    error = Check(name="data", level="Error", reason="MissingColumn", message="x" * 80)
    for result, code, preflight in (
        (Result(failure=failure), 1, False),
        (Result(checks=[error] * 2), 0, True),
    ):
        data = result.encode().decode()
        for kept in range(0, len(data), 7):
            world = World(restarts={"limit": 0}, preflight={"enabled": preflight}).settle()
            world.end(world.start_pods(world.of("Job")[0])[0], code, data[:kept])
            assert world.settle().status.phase == "Failed", data[:kept]
