"""The training pod: torchrun with the trainer, and the vLLM sidecar beside it."""

from collections.abc import Sequence

from grpo_api.base import Json
from grpo_api.contract import Env, log_path
from grpo_api.run import Run
from grpo_api.spec import GRPORunSpec
from grpo_operator import naming
from grpo_operator.backends.workload import RENDEZVOUS_SECONDS
from grpo_operator.resources import (
    affinity,
    compile_cache,
    object_storage,
    pods,
    pool,
    reader,
    runtime,
    sandbox,
    service_keys,
    storage,
    vllm,
    weights,
)
from grpo_operator.resources.pods import Variables, from_secret, literal
from grpo_operator.settings import Settings

CONTAINER = "pytorch"  # the name that PyTorchJob demands
LAUNCHER = "torch.distributed.run"
PROGRESS_PORT_NAME = "progress"
PROGRESS_PORT = 8090


def _shared_env(run: Run) -> Variables:
    return {
        **runtime.download_env(run),
        **({Env.SIDECAR_PORT: str(vllm.PORT)} if run.spec.has_sidecar else {}),
    }


def _tracking_env(run: Run) -> Variables:
    env: dict[str, str | Json] = {"TENSORBOARD_LOGGING_DIR": f"$({Env.RUN_DIR})/tensorboard"}
    if wandb := run.spec.logging.wandb:
        names = {"WANDB_PROJECT": wandb.project, "WANDB_ENTITY": wandb.entity, "WANDB_RUN_GROUP": wandb.group}
        env |= {variable: literal(name) for variable, name in names.items() if name}
        # Every attempt continues one W&B run.
        env |= {"WANDB_RUN_ID": run.metadata.uid, "WANDB_RESUME": "allow", "WANDB_DIR": f"$({Env.RUN_DIR})"}
        if wandb.secret_name:
            env["WANDB_API_KEY"] = from_secret(wandb.secret_name, "WANDB_API_KEY")
    return env


def _trainer_resources(run: Run) -> Json:
    workers = run.spec.workers
    result = pods.resources(workers, workers.gpu_resource_name, workers.gpus)
    return weights.Volume.of(run).added_to(result) if weights.is_needed(run) else result


def _trainer(run: Run, attempt: int, image: str, mounts: list[Json], given_env: Variables) -> Json:
    spec = run.spec
    env: Variables = {
        **given_env,
        **object_storage.client_env(run),
        Env.ATTEMPT: str(attempt),
        Env.PROGRESS_PORT: str(PROGRESS_PORT),
        Env.LEADER_PORT: str(PROGRESS_PORT),
        **({Env.WEIGHTS_DIR: weights.PATH} if weights.is_needed(run) else {}),
        **pool.trainer_env(run),
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank ${rank}] ",
        **_shared_env(run),
        **runtime.device_env(spec.workers, spec.workers.gpus),
        **runtime.thread_env(spec.workers, spec.workers.processes_per_node),
        **_tracking_env(run),
        **(sandbox.client_env(run) if spec.runs_code else {}),
        **(reader.client_env(run) if spec.trains_with_reader else {}),
        **service_keys.client_env(run, spec.training_keys),
    }
    torchrun = [
        f"--nproc-per-node={spec.workers.processes_per_node}",
        f"--rdzv-conf=timeout={RENDEZVOUS_SECONDS}",
        f"--log-dir=$({Env.RUN_DIR})/{log_path(attempt, '$(PET_NODE_RANK)')}",
        "--tee=3",
        f"--shutdown-timeout={spec.workers.termination_grace_period_seconds}",
    ]
    return pods.container(
        CONTAINER,
        [spec.workers],
        image=image,
        command=["python", "-m", LAUNCHER, *torchrun, "--module", "grpo_trainer"],
        env=env,
        mounts=mounts,
        resources=_trainer_resources(run),
        ports=[{"name": PROGRESS_PORT_NAME, "containerPort": PROGRESS_PORT}],
    )


def _sidecar_log(attempt: int) -> str:
    return f"{log_path(attempt)}/vllm-$({Env.POD_IP}).log"


def _sidecar(
    run: Run, spec: GRPORunSpec, attempt: int, image: str, shared_mounts: list[Json], place: Sequence[str]
) -> Json:
    # It has no probes. The trainer waits for it, since a pod that is slow to be ready fails a PyTorchJob.
    options, model = spec.rollout.sidecar, runtime.sources(run, with_checkpoint=False)
    return pods.container(
        vllm.CONTAINER,
        [spec.workers, options],
        image=image,
        command=vllm.policy_sidecar(
            spec.model_copy(update={"model": run.with_origin(run.origin).spec.model}),
            f"$({Env.RUN_DIR})/{_sidecar_log(attempt)}",
        ),
        env={
            Env.RUN_DIR: storage.run_dir(run),
            **object_storage.location_env(run),
            **model.env,
            **_shared_env(run),
            **vllm.policy_env(spec.sidecar_gpus),
            **compile_cache.env(run, vllm.CONTAINER, spec.sidecar_gpus, place),
            **runtime.device_env(options, spec.sidecar_gpus),
        },
        mounts=[*shared_mounts, *model.mounts],
        resources=pods.resources(options, spec.workers.gpu_resource_name, spec.sidecar_gpus),
    )


def pod_template(
    run: Run, attempt: int, settings: Settings, place: Sequence[str], launch_env: Variables
) -> Json:
    """The last two come from the back end: see `Workload.place` and `Template`."""
    spec = run.spec
    image = settings.trainer_image(on_gpu=bool(spec.workers.gpus or spec.sidecar_gpus))
    scratch, inputs = (
        runtime.scratch(run),
        runtime.inputs(run, naming.attempt_name(run, attempt), spec.config_maps),
    )
    source = runtime.sources(run, with_checkpoint=True)
    mounts, volumes = scratch.mounts, [*scratch.volumes, *inputs.volumes, *source.volumes]
    sidecars = []
    if weights.is_needed(run):
        volumes.append(weights.Volume.of(run).to_json())
        mounts.append(weights.MOUNT)
    if isinstance(spec, GRPORunSpec) and spec.has_sidecar:
        sidecars.append(_sidecar(run, spec, attempt, image, mounts, place))
    if spec.trains_with_reader:
        sidecars += reader.sidecars(run, spec.workers, settings, _sidecar_log(attempt))
    return pods.template(
        run,
        spec.workers.model_copy(update={"affinity": affinity.avoiding(spec.workers.affinity, run.status)}),
        settings,
        labels=naming.labels(run, "trainer", attempt),
        main=_trainer(
            run,
            attempt,
            image,
            [*mounts, *inputs.mounts, *source.mounts],
            {
                **inputs.env,
                **source.env,
                **launch_env,
                **compile_cache.env(run, CONTAINER, spec.workers.gpus, place),
            },
        ),
        sidecars=sidecars,
        volumes=volumes,
        restartPolicy="Never",
        serviceAccountName=spec.storage.service_account_name,
        terminationGracePeriodSeconds=spec.workers.termination_grace_period_seconds,
    )
