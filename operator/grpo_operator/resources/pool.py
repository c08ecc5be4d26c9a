"""The pool of an attempt: a Deployment of vLLM servers, and the token that they share with its trainers."""

from typing import Self

from grpo_api import GROUP
from grpo_api.base import Document, Json
from grpo_api.contract import Env
from grpo_api.rollout import Pool
from grpo_api.run import Run
from grpo_api.spec import GRPORunSpec
from grpo_operator import naming
from grpo_operator.resources import pods, runtime, vllm, weights
from grpo_operator.resources.pods import Variables, from_secret, mount, volume
from grpo_operator.settings import Settings
from grpo_operator.views import Child

LEADER_PORT = 8091
SERVER_PORT = 8001
_MODULE = "grpo_trainer.engines.pool_server"
_TERMS_ANNOTATION = f"{GROUP}/pool-terms"
# What a pod needs to be admitted and to start. Not the trainer's variables and volumes, which hold its
# secrets and data, and not its choice of nodes.
_INHERITED = (
    "image_pull_policy",
    "image_pull_secrets",
    "pod_security_context",
    "priority_class_name",
    "runtime_class_name",
    "security_context",
)
_KUEUE = "kueue.x-k8s.io/"


class Terms(Document):
    """What an attempt's trainers expect of their servers, whatever the spec and the operator become.

    The attempt's workload carries them.
    """

    image: str
    has_priorities: bool

    @classmethod
    def of_new_attempt(cls, run: Run, settings: Settings) -> Self:
        spec = _spec(run)
        default = settings.trainer_image(on_gpu=bool(spec.workers.gpus or spec.pool_gpus))
        return cls(image=spec.workers.image or default, has_priorities=spec.rollout.overlap)

    @classmethod
    def carried_by(cls, workload: Child) -> Self | None:
        text = workload.annotations.get(_TERMS_ANNOTATION)
        return cls.model_validate_json(text) if text else None

    def put_on(self, workload: Json) -> Json:
        return naming.annotated(workload, _TERMS_ANNOTATION, self.model_dump_json())


def _spec(run: Run) -> GRPORunSpec:
    assert isinstance(run.spec, GRPORunSpec), "no other run has a pool"
    return run.spec


def of(run: Run) -> Pool | None:
    return run.spec.rollout.pool if isinstance(run.spec, GRPORunSpec) else None


def gpu_resource_name(run: Run) -> str:
    own = of(run)
    return (own and own.gpu_resource_name) or run.spec.workers.gpu_resource_name


def gpu_resource_names(run: Run) -> set[str]:
    """Those under which any pod of the run asks for GPUs."""
    return {run.spec.workers.gpu_resource_name, gpu_resource_name(run)}


def secret_name(run: Run) -> str:
    """All attempts share one Secret, since the operator may delete none."""
    return naming.child_name(run, "pool")


def token_secret(run: Run, token: str) -> Json:
    body = {"immutable": True, "stringData": {Env.POOL_TOKEN.value: token}}
    return naming.child(run, "Secret", secret_name(run), naming.labels(run, "pool"), body)


def _token(run: Run) -> Variables:
    return {Env.POOL_TOKEN: from_secret(secret_name(run), Env.POOL_TOKEN.value)}


def trainer_env(run: Run) -> Variables:
    return {Env.POOL_PORT: str(LEADER_PORT), **_token(run)} if of(run) else {}


def _with_inherited(spec: GRPORunSpec, own: Pool) -> Pool:
    taken = {key: getattr(spec.workers, key) for key in _INHERITED if getattr(own, key) is None}
    if own.labels is None:
        # With the trainer's queue, Kueue would admit each server by itself, behind whatever waits there.
        labels = spec.workers.labels or {}
        taken["labels"] = {key: value for key, value in labels.items() if not key.startswith(_KUEUE)}
    return own.model_copy(update=taken)


def _server(run: Run, options: Pool, leader: str, terms: Terms) -> Json:
    spec = _spec(run)
    gpus, folder = spec.pool_gpus, f"$({Env.WEIGHTS_DIR})"
    flags = vllm.policy_options(spec, gpus, has_priorities=terms.has_priorities)
    requested = pods.resources(options, gpu_resource_name(run), gpus)
    return pods.container(
        vllm.CONTAINER,
        [options],
        image=terms.image,
        command=["python", "-m", _MODULE, *vllm.server(folder, flags, options.args, gpus)],
        env={
            Env.POOL_URL: f"http://{leader}:{LEADER_PORT}",
            **_token(run),
            Env.SERVER_PORT: str(SERVER_PORT),
            Env.SIDECAR_PORT: str(vllm.PORT),
            Env.WEIGHTS_DIR: weights.PATH,
            **runtime.QUIET,
            **vllm.policy_env(gpus),
            **runtime.device_env(options, gpus),
        },
        mounts=[weights.MOUNT, mount("shm", "/dev/shm"), mount("scratch", "/tmp")],
        resources=weights.Volume.of_server(run).added_to(requested),
        ports=[{"name": "gate", "containerPort": SERVER_PORT}],
        # Every route needs the token. The port opens once vLLM has the trainer's weights.
        readinessProbe={"tcpSocket": {"port": "gate"}, "periodSeconds": 3, "timeoutSeconds": 5},
    )


def deployment(run: Run, attempt: int, leader: str, terms: Terms, settings: Settings) -> Json:
    """`leader` is the host of rank 0. The result carries a hash of itself, to tell when it changes."""
    spec, own = _spec(run), of(run)
    assert own
    options, labels = _with_inherited(spec, own), naming.labels(run, "pool", attempt)
    template = pods.template(
        run,
        options,
        settings,
        labels=labels,
        main=_server(run, options, leader, terms),
        volumes=[
            weights.Volume.of_server(run).to_json(),
            runtime.shared_memory(run),
            volume("scratch", {"emptyDir": {}}),
        ],
        gpu_resource=gpu_resource_name(run),
        schedulerName=spec.scheduling.scheduler_name,
    )
    body = {
        "replicas": own.replicas,
        "selector": {"matchLabels": naming.selector(run, "pool", attempt)},
        # No surge, for which there may be no GPU.
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "25%"}},
        "template": template,
    }
    name = f"{naming.attempt_name(run, attempt)}-pool"
    return naming.hashed(naming.child(run, "Deployment", name, labels, {"spec": body}))
