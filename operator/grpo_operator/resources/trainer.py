"""The training pod: torchrun with the trainer, and the vLLM sidecar beside it."""

import json
import math

from kubernetes.utils.quantity import parse_quantity

from grpo_api.base import Json
from grpo_api.contract import Env, log_path
from grpo_api.pods import ContainerOptions
from grpo_api.run import GRPORun
from grpo_api.spec import GRPORunSpec
from grpo_operator import naming
from grpo_operator.resources import pods, sandbox, storage, vllm
from grpo_operator.resources.pods import Variables, from_secret, literal, mount, volume
from grpo_operator.settings import Settings

CONTAINER = "pytorch"  # the name that PyTorchJob demands
PROGRESS_PORT_NAME = "progress"
_PROGRESS_PORT = 8090
_SPEC_PATH = "/grpo/spec"
_WEIGHTS_PATH = "/grpo/weights"
_REWARDS_PATH = "/grpo/rewards"
_NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}
# Peers may still be pulling a large image, or waiting for a node.
_RENDEZVOUS_SECONDS = 3600


def config_map(run: GRPORun, attempt: int) -> Json:
    """One for each attempt, so that all its ranks read the same spec however late they start."""
    identity = run.metadata.model_dump(include={"name", "namespace", "uid", "generation"}, exclude_none=True)
    resolved = {
        "apiVersion": run.api_version,
        "kind": run.kind,
        "metadata": identity,
        "spec": run.spec.to_json(),
    }
    body = {"immutable": True, "data": {"run.json": json.dumps(resolved, indent=1)}}
    labels = naming.labels(run, "trainer", attempt)
    return naming.child(run, "ConfigMap", naming.attempt_name(run, attempt), labels, body)


def reward_config_maps(spec: GRPORunSpec) -> list[str]:
    return list(dict.fromkeys(reward.config_map for reward in spec.rewards if reward.config_map))


def _shared_env(run: GRPORun) -> Variables:
    secret = run.spec.hub.read_secret_name
    return {
        **_NO_TELEMETRY,
        **storage.cache_env(run),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **({"HF_TOKEN": from_secret(secret, "HF_TOKEN")} if secret else {}),
        **({Env.SIDECAR_PORT: str(vllm.PORT)} if run.spec.engine == "Sidecar" else {}),
    }


def _device_env(options: ContainerOptions, gpus: int) -> dict[str, str]:
    if gpus:
        return {}
    # NVIDIA's runtime shows every GPU of the node to a CUDA image that asked for none.
    env = {"NVIDIA_VISIBLE_DEVICES": "void"}
    amounts = options.resources and (options.resources.requests | options.resources.limits)
    if amounts and "cpu" in amounts:  # torch would start a thread for each core of the node
        env["OMP_NUM_THREADS"] = str(max(1, math.floor(parse_quantity(amounts["cpu"]))))
    return env


def _tracking_env(run: GRPORun) -> Variables:
    env: dict[str, str | Json] = {"TENSORBOARD_LOGGING_DIR": f"$({Env.RUN_DIR})/tensorboard"}
    if wandb := run.spec.logging.wandb:
        names = {"WANDB_PROJECT": wandb.project, "WANDB_ENTITY": wandb.entity, "WANDB_RUN_GROUP": wandb.group}
        env |= {variable: literal(name) for variable, name in names.items() if name}
        # Every attempt continues one W&B run.
        env |= {"WANDB_RUN_ID": run.metadata.uid, "WANDB_RESUME": "allow", "WANDB_DIR": f"$({Env.RUN_DIR})"}
        if wandb.secret_name:
            env["WANDB_API_KEY"] = from_secret(wandb.secret_name, "WANDB_API_KEY")
    return env


def _trainer_resources(spec: GRPORunSpec) -> Json:
    result = pods.resources(spec.workers, spec.workers.gpu_resource_name, spec.workers.gpus)
    if spec.engine == "Sidecar":
        # The kernel charges a memory volume to whoever writes it, and the scheduler does not count it.
        key = "memory" if spec.rollout.sidecar.weights_medium == "Memory" else "ephemeral-storage"
        for amounts in [a for a in result.values() if key in a] or [result["requests"]]:
            total = parse_quantity(amounts.get(key, 0)) + spec.sidecar_weights_bytes
            amounts[key] = f"{math.ceil(total / 2**20)}Mi"
    return result


def _trainer(
    run: GRPORun, attempt: int, image: str, shared_mounts: list[Json], launch_env: Variables
) -> Json:
    spec = run.spec
    reward_paths = [f"{_REWARDS_PATH}/{name}" for name in reward_config_maps(spec)]
    env: Variables = {
        Env.RUN_FILE: f"{_SPEC_PATH}/run.json",
        Env.RUN_DIR: storage.run_dir(run),
        Env.ATTEMPT: str(attempt),
        Env.PROGRESS_PORT: str(_PROGRESS_PORT),
        **({Env.WEIGHTS_DIR: _WEIGHTS_PATH} if spec.engine == "Sidecar" else {}),
        **({Env.REWARD_PATH: ":".join(reward_paths)} if reward_paths else {}),
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank ${rank}] ",
        **launch_env,
        **_shared_env(run),
        **_device_env(spec.workers, spec.workers.gpus),
        **_tracking_env(run),
        **sandbox.client_env(run),
    }
    torchrun = [
        f"--nproc-per-node={spec.workers.processes_per_node}",
        f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}",
        f"--log-dir=$({Env.RUN_DIR})/{log_path(attempt, '$(PET_NODE_RANK)')}",
        "--tee=3",
    ]
    return pods.container(
        CONTAINER,
        [spec.workers],
        image=image,
        command=["python", "-m", "torch.distributed.run", *torchrun, "--module", "grpo_trainer"],
        env=env,
        mounts=[
            *shared_mounts,
            mount("spec", _SPEC_PATH, read_only=True),
            *(mount(f"rewards-{index}", path, read_only=True) for index, path in enumerate(reward_paths)),
        ],
        resources=_trainer_resources(spec),
        ports=[{"name": PROGRESS_PORT_NAME, "containerPort": _PROGRESS_PORT}],
    )


def _sidecar(run: GRPORun, image: str, shared_mounts: list[Json]) -> Json:
    # It has no probes. The trainer waits for it, since a pod that is slow to be ready fails a PyTorchJob.
    spec, options = run.spec, run.spec.rollout.sidecar
    return pods.container(
        vllm.CONTAINER,
        [spec.workers, options],
        image=image,
        command=vllm.command(spec),
        env={**_shared_env(run), **vllm.env(spec), **_device_env(options, spec.sidecar_gpus)},
        mounts=shared_mounts,
        resources=pods.resources(options, spec.workers.gpu_resource_name, spec.sidecar_gpus),
    )


def pod_template(run: GRPORun, attempt: int, settings: Settings, launch_env: Variables) -> Json:
    """`launch_env` tells torchrun where its peers are, where the workload's controller does not."""
    spec = run.spec
    image = settings.gpu_image if spec.workers.gpus or spec.sidecar_gpus else settings.cpu_image
    mounts = [*storage.mounts(run), mount("shm", "/dev/shm"), mount("scratch", "/tmp")]
    volumes = [
        *storage.volumes(run),
        volume("shm", {"emptyDir": {"medium": "Memory", "sizeLimit": spec.workers.shared_memory_size}}),
        volume("scratch", {"emptyDir": {}}),
        volume("spec", {"configMap": {"name": naming.attempt_name(run, attempt)}}),
        *(
            volume(f"rewards-{i}", {"configMap": {"name": name}})
            for i, name in enumerate(reward_config_maps(spec))
        ),
    ]
    if spec.engine == "Sidecar":
        medium = {"medium": "Memory"} if spec.rollout.sidecar.weights_medium == "Memory" else {}
        volumes.append(
            volume("weights", {"emptyDir": {**medium, "sizeLimit": str(spec.sidecar_weights_bytes)}})
        )
        mounts.append(mount("weights", _WEIGHTS_PATH))
    return pods.template(
        spec.workers,
        settings,
        labels=naming.labels(run, "trainer", attempt),
        main=_trainer(run, attempt, image, mounts, launch_env),
        sidecars=[_sidecar(run, image, mounts)] if spec.engine == "Sidecar" else [],
        volumes=volumes,
        restartPolicy="Never",
    )
