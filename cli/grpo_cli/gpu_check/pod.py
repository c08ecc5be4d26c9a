"""The pod that runs the GPU tests. It is built as a trainer's pod is, so that it meets the same rules."""

from collections.abc import Sequence

from grpo_api import API_VERSION
from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.overrides import NoSuchPlace, assign, parts_of
from grpo_api.pods import PodOptions
from grpo_api.run import Run
from grpo_api.validation import parse_run
from grpo_api.yaml_files import parse_documents
from grpo_operator.resources import pods, runtime
from grpo_operator.settings import Settings

CONTAINER = "tests"
NAME = "grpo-check-gpu"
_FIELDS = (
    *(str(field.alias) for field in PodOptions.model_fields.values()),
    "gpuResourceName",
    "sharedMemorySize",
)
# Each GPU has a rank or a server of vLLM, beside the tests' own process.
_GIB_FOR_TESTS, _GIB_FOR_A_GPU = 4, 6


def stand_in_run(gpus: int, assignments: Sequence[str]) -> Run:
    """A run of which only `spec.workers` is read."""
    workers: Json = {"gpus": gpus}
    spec = {"model": {"name": "a/b"}, "dataset": {"path": "a"}, "rewards": [{"name": "accuracy"}]}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        match parts_of(path):
            case ["workers", field, *_] if equals and field in _FIELDS:
                value = next(iter(parse_documents(text, f"--set {path}")), None)
            case _:
                raise InputError(
                    f"--set {path}: write workers.FIELD=VALUE, with one of {', '.join(_FIELDS)}."
                )
        try:
            assign({"workers": workers}, path, value)
        except NoSuchPlace as error:
            raise InputError(f"--set {path}: {error}.") from None
    document = {"apiVersion": API_VERSION, "kind": "GRPORun", "metadata": {"name": NAME}}
    return parse_run(document | {"spec": spec | {"workers": workers}}, "--set")


def pytest_arguments(selection: str | None) -> list[str]:
    quiet = ["-qq", "--no-summary", "--tb=short", "-p", "no:cacheprovider"]
    chosen = [f"-k={selection}"] if selection else []
    return ["-p", "grpo_cli.gpu_check.plugin", *quiet, "--continue-on-collection-errors", *chosen]


def pod_for(run: Run, settings: Settings, *, selection: str | None, seconds: int) -> Json:
    """With no GPU in the run, the CPU stands in. The deadline frees the GPUs if the command is killed."""
    workers = run.spec.workers
    resources = pods.resources(workers, workers.gpu_resource_name, workers.gpus)
    if not any("memory" in amounts for amounts in (workers.to_json().get("resources") or {}).values()):
        resources["requests"]["memory"] = f"{_GIB_FOR_TESTS + _GIB_FOR_A_GPU * workers.gpus}Gi"
    on_cpu = {} if workers.gpus else {"GRPO_TEST_DEVICE": "cpu"}
    main = pods.container(
        CONTAINER,
        [workers],
        image=settings.trainer_image(on_gpu=bool(workers.gpus)),
        command=["python", "-m", "pytest", *map(pods.literal, pytest_arguments(selection)), "tests/gpu"],
        env={**pods.IDENTITY, **runtime.QUIET, **runtime.device_env(workers, workers.gpus), **on_cpu},
        mounts=[pods.mount("shm", "/dev/shm"), pods.mount("scratch", "/tmp")],
        resources=resources,
        is_ours=False,
        workingDir="/src",
    )
    template = pods.template(
        run,
        workers,
        settings,
        labels={"app.kubernetes.io/name": NAME},
        main=main,
        volumes=[runtime.shared_memory(run), pods.volume("scratch", {"emptyDir": {}})],
        restartPolicy="Never",
        activeDeadlineSeconds=seconds,
        terminationGracePeriodSeconds=1,
    )
    metadata = template["metadata"] | {"generateName": f"{NAME}-"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
