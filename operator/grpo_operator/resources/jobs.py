"""The Jobs beside training. Each has one pod and retries nothing: the operator does."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from grpo_api import GROUP
from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.pods import PodOptions, Resources
from grpo_api.run import Run
from grpo_api.status import Status
from grpo_operator import naming, tasks
from grpo_operator.backends.job import scheduled
from grpo_operator.backends.scheduling import placed
from grpo_operator.resources import object_storage, pods, reader, runtime, sandbox, service_keys
from grpo_operator.resources.pods import Variables, from_secret
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task

CONTAINER = "job"
TASK_ANNOTATION = f"{GROUP}/task"
# A connection that has gone silent must not hold up every later upload.
_DEADLINE_SECONDS = 6 * 3600
_ORDER_FILE = "order.json"
_ALL_SETTINGS = frozenset(PodOptions.model_fields)
WORKER_SETTINGS = _ALL_SETTINGS - {"resources", "annotations"}
# What any pod needs to be admitted, reach the trainer's node and read its files. None of it brings code.
ACCESS_SETTINGS = (
    "image_pull_policy",
    "image_pull_secrets",
    "labels",
    "pod_security_context",
    "priority_class_name",
    "security_context",
    "tolerations",
)


@dataclass(frozen=True)
class Work:
    options: PodOptions
    image: str
    arguments: list[str]
    env: Variables = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    code: Sequence[str] = ()
    """ConfigMaps for the Python path."""
    gpus: int = 0
    deadline_seconds: int | None = _DEADLINE_SECONDS
    asks_reader: bool = False
    reaches_storage: bool = True


def name(run: Run, task: Task, tries: int) -> str:
    return naming.child_name(run, f"{task.key}-{tries % 100}")


def inherit(run: Run, inherited: Collection[str], own: PodOptions, resources: Resources | None) -> PodOptions:
    chosen = {key: getattr(run.spec.workers, key) for key in inherited} | {"resources": resources}
    return PodOptions(**chosen | {k: v for k in _ALL_SETTINGS if (v := getattr(own, k)) is not None})


def _benchmark(run: Run, task: Task, settings: Settings) -> Work:
    spec, benchmark = run.spec, task.benchmark(run.spec)
    gpus = spec.gpus_for(benchmark)
    options = inherit(run, WORKER_SETTINGS, spec.evaluation, None)
    return Work(
        options.model_copy(update={"resources": benchmark.resources or options.resources}),
        settings.trainer_image(on_gpu=bool(gpus or spec.workers.gpus)),
        [
            "grpo_trainer.benchmarks",
            f"--benchmark={benchmark.label}",
            f"--step={task.step}",
            f"--gpus={gpus}",
        ],
        env={
            **runtime.download_env(run),
            **(sandbox.client_env(run) if spec.runs_code_for(benchmark) else {}),
            **(reader.client_env(run) if benchmark.needs_reader else {}),
            **service_keys.client_env(run, spec.keys_for(benchmark)),
        },
        code=spec.config_maps_for(benchmark),
        gpus=gpus,
        deadline_seconds=None,
        asks_reader=benchmark.needs_reader,
    )


def publisher_options(run: Run) -> PodOptions:
    modest = Resources(requests={"cpu": "100m", "memory": "1Gi"})
    return inherit(run, ACCESS_SETTINGS, run.spec.hub.publisher, modest)


def write_token(run: Run) -> Variables:
    secret = run.spec.hub.secret_name
    return {"HF_TOKEN": from_secret(secret, "HF_TOKEN")} if secret else {}


def _publish(run: Run, status: Status, task: Task, settings: Settings) -> Work:
    return Work(
        publisher_options(run),
        settings.cpu_image,
        ["grpo_trainer.publishing"],
        env={Env.ORDER_FILE: f"{runtime.SPEC_PATH}/{_ORDER_FILE}", **write_token(run)},
        files={_ORDER_FILE: tasks.publish_order(task, status, run.spec).model_dump_json(exclude_none=True)},
    )


def tidy_options(run: Run) -> PodOptions:
    least = Resources(requests={"cpu": "10m", "memory": "128Mi"})
    return inherit(run, ACCESS_SETTINGS, run.spec.hub.publisher, least)


def _tidy(run: Run, status: Status, settings: Settings) -> Work:
    through, spared = tasks.tidy_order(status, run.spec)
    return Work(
        tidy_options(run),
        settings.cpu_image,
        ["grpo_trainer.tidy", f"--through={through}", "--spare", *map(str, spared)],
    )


def _beside_the_others(run: Run, affinity: Json | None) -> Json:
    """The term matches the pod itself, which lets the first go anywhere when no other is running."""
    mounting = {"key": naming.COMPONENT_LABEL, "operator": "In", "values": ["trainer", "job"]}
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {
            "matchLabels": {naming.UID_LABEL: run.metadata.uid},
            "matchExpressions": [mounting],
        },
    }
    # The user's pod rules were written for the trainer, and could contradict this one.
    nodes = {key: value for key, value in (affinity or {}).items() if key == "nodeAffinity"}
    return nodes | {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def objects(
    run: Run, status: Status, task: Task, job_name: str, settings: Settings, *, is_on_one_node: bool
) -> list[Json]:
    """`is_on_one_node` says that the run's volume cannot be mounted on two."""
    if task.lane == "benchmark":
        work = _benchmark(run, task, settings)
    else:
        work = (
            _publish(run, status, task, settings) if task.lane == "publish" else _tidy(run, status, settings)
        )
    if is_on_one_node:
        affinity = _beside_the_others(run, work.options.affinity)
        work = replace(work, options=work.options.model_copy(update={"affinity": affinity}))
    reads_the_model = task.lane == "benchmark" and task.step == 0
    folders = [runtime.scratch(run), *[runtime.sources(run, with_checkpoint=False)] * reads_the_model]
    spec, job = built(run, "job", job_name, work, folders, settings)
    return [spec, naming.annotated(job, TASK_ANNOTATION, task.encode())]


def pod_template(
    run: Run,
    labels: dict[str, str],
    work: Work,
    given: Sequence[runtime.Inputs],
    settings: Settings,
    sidecars: Sequence[Json] = (),
) -> Json:
    options = work.options
    env = {name: value for inputs in given for name, value in inputs.env.items()}
    env |= object_storage.client_env(run) if work.reaches_storage else {}
    container = pods.container(
        CONTAINER,
        [options],
        image=work.image,
        command=["python", "-m", *work.arguments],
        env={**env, **runtime.QUIET, **runtime.device_env(options, work.gpus), **work.env},
        mounts=[mount for inputs in given for mount in inputs.mounts],
        resources=pods.resources(options, run.spec.workers.gpu_resource_name, work.gpus),
    )
    return pods.template(
        run,
        options,
        settings,
        labels=labels,
        main=container,
        sidecars=sidecars,
        volumes=[volume for inputs in given for volume in inputs.volumes],
        restartPolicy="Never",
        serviceAccountName=run.spec.storage.service_account_name if work.reaches_storage else None,
    )


def built(
    run: Run,
    component: naming.Component,
    job_name: str,
    work: Work,
    folders: Sequence[runtime.Inputs],
    settings: Settings,
) -> list[Json]:
    """The ConfigMap with the spec, and the Job."""
    options, labels = work.options, naming.labels(run, component)
    given = [*folders, runtime.inputs(run, job_name, work.code)]
    sidecars = (
        reader.sidecars(run, options, settings, f"logs/{job_name}/reader.log") if work.asks_reader else []
    )
    template = placed(pod_template(run, labels, work, given, settings, sidecars), run.spec.scheduling)
    deadline = {"activeDeadlineSeconds": work.deadline_seconds} if work.deadline_seconds else {}
    spec = {"backoffLimit": 0, "podReplacementPolicy": "Failed", **deadline, "template": template}
    job = scheduled(naming.child(run, "Job", job_name, labels, {"spec": spec}), run.spec.scheduling)
    return [naming.stamped(run, obj) for obj in (runtime.config_map(run, job_name, labels, work.files), job)]
