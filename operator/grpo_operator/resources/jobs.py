"""The Jobs beside training. Each has one pod and retries nothing: the operator does."""

from collections.abc import Collection
from dataclasses import dataclass, field

from grpo_api import GROUP
from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.pods import PodOptions, Resources
from grpo_api.rewards import Reward
from grpo_api.run import GRPORun
from grpo_api.status import Status
from grpo_operator import naming, tasks
from grpo_operator.resources import pods, runtime, sandbox
from grpo_operator.resources.pods import Variables, from_secret
from grpo_operator.resources.scheduling import scheduled
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task

CONTAINER = "job"
TASK_ANNOTATION = f"{GROUP}/task"
# A connection that has gone silent must not hold up every later upload.
_DEADLINE_SECONDS = 6 * 3600
_ORDER_FILE = "order.json"
_ALL_SETTINGS = frozenset(PodOptions.model_fields)
# What any pod needs to be admitted, reach the trainer's node and read its files. None of it brings code.
_ACCESS_SETTINGS = (
    "image_pull_policy",
    "image_pull_secrets",
    "labels",
    "pod_security_context",
    "priority_class_name",
    "security_context",
    "tolerations",
)


@dataclass(frozen=True)
class _Work:
    options: PodOptions
    image: str
    arguments: list[str]
    env: Variables = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    rewards: list[Reward] = field(default_factory=list)
    gpus: int = 0


def name(run: GRPORun, task: Task, tries: int) -> str:
    return naming.child_name(run, f"{task.key}-{tries % 100}")


def _inherit(
    run: GRPORun, inherited: Collection[str], own: PodOptions, resources: Resources | None
) -> PodOptions:
    chosen = {key: getattr(run.spec.workers, key) for key in inherited} | {"resources": resources}
    return PodOptions(**chosen | {k: v for k in _ALL_SETTINGS if (v := getattr(own, k)) is not None})


def _benchmark(run: GRPORun, task: Task, settings: Settings) -> _Work:
    spec, benchmark = run.spec, task.benchmark(run.spec)
    gpus = spec.gpus_for(benchmark)
    options = _inherit(run, _ALL_SETTINGS - {"resources", "annotations"}, spec.evaluation, None)
    return _Work(
        options.model_copy(update={"resources": benchmark.resources or options.resources}),
        settings.trainer_image(on_gpu=bool(gpus or spec.workers.gpus)),
        [
            "grpo_trainer.benchmarks",
            f"--benchmark={benchmark.label}",
            f"--step={task.step}",
            f"--gpus={gpus}",
        ],
        env={**runtime.download_env(run), **(sandbox.client_env(run) if benchmark.runs_code else {})},
        rewards=[benchmark.reward] if benchmark.reward else [],
        gpus=gpus,
    )


def _publish(run: GRPORun, status: Status, task: Task, settings: Settings) -> _Work:
    hub = run.spec.hub
    token = {"HF_TOKEN": from_secret(hub.secret_name, "HF_TOKEN")} if hub.secret_name else {}
    return _Work(
        _inherit(run, _ACCESS_SETTINGS, hub.publisher, Resources(requests={"cpu": "100m", "memory": "1Gi"})),
        settings.cpu_image,
        ["grpo_trainer.publishing"],
        env={Env.ORDER_FILE: f"{runtime.SPEC_PATH}/{_ORDER_FILE}", **token},
        files={_ORDER_FILE: tasks.publish_order(task, status, run.spec).model_dump_json(exclude_none=True)},
    )


def _tidy(run: GRPORun, status: Status, settings: Settings) -> _Work:
    through, spared = tasks.tidy_order(status, run.spec)
    least = Resources(requests={"cpu": "10m", "memory": "128Mi"})
    return _Work(
        _inherit(run, _ACCESS_SETTINGS, run.spec.hub.publisher, least),
        settings.cpu_image,
        ["grpo_trainer.tidy", f"--through={through}", "--spare", *map(str, spared)],
    )


def _beside_the_others(run: GRPORun, affinity: Json | None) -> Json:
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
    run: GRPORun, status: Status, task: Task, job_name: str, settings: Settings, *, is_on_one_node: bool
) -> list[Json]:
    """`is_on_one_node` says that the run's volume cannot be mounted on two."""
    if task.lane == "benchmark":
        work = _benchmark(run, task, settings)
    else:
        work = (
            _publish(run, status, task, settings) if task.lane == "publish" else _tidy(run, status, settings)
        )
    options, labels = work.options, naming.labels(run, "job")
    if is_on_one_node:
        options = options.model_copy(update={"affinity": _beside_the_others(run, options.affinity)})
    inputs, scratch = runtime.inputs(run, job_name, work.rewards), runtime.scratch(run)
    container = pods.container(
        CONTAINER,
        [options],
        image=work.image,
        command=["python", "-m", *work.arguments],
        env={**inputs.env, **runtime.QUIET, **runtime.device_env(options, work.gpus), **work.env},
        mounts=[*scratch.mounts, *inputs.mounts],
        resources=pods.resources(options, run.spec.workers.gpu_resource_name, work.gpus),
    )
    volumes = [*scratch.volumes, *inputs.volumes]
    template = pods.template(
        options, settings, labels=labels, main=container, volumes=volumes, restartPolicy="Never"
    )
    deadline = {} if task.lane == "benchmark" else {"activeDeadlineSeconds": _DEADLINE_SECONDS}
    spec = {"backoffLimit": 0, "podReplacementPolicy": "Failed", **deadline, "template": template}
    job = naming.annotated(
        naming.child(run, "Job", job_name, labels, {"spec": spec}), TASK_ANNOTATION, task.encode()
    )
    job = scheduled(job, run.spec.scheduling, 1)
    return [naming.stamped(run, obj) for obj in (runtime.config_map(run, job_name, labels, work.files), job)]
