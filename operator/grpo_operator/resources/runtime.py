"""What every pod that runs the trainer's image is given: the spec, the volume and the user's rewards."""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kubernetes.utils.quantity import parse_quantity

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.object_storage import is_url
from grpo_api.pod_spec import for_pod
from grpo_api.pods import ContainerOptions
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.resources import storage
from grpo_operator.resources.pods import Variables, from_secret, literal, mount, volume

SPEC_PATH = "/grpo/spec"
_SOURCE_PATH = "/grpo/source"
_REWARDS_PATH = "/grpo/rewards"
QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def config_map(run: Run, name: str, labels: dict[str, str], files: dict[str, str] | None = None) -> Json:
    """One for each workload, so that all its pods read the same spec however late they start."""
    run = run.with_origin(run.origin)
    body = {"immutable": True, "data": {"run.json": json.dumps(for_pod(run)), **(files or {})}}
    return naming.child(run, "ConfigMap", name, labels, body)


@dataclass(frozen=True)
class Inputs:
    env: Variables
    mounts: list[Json]
    volumes: list[Json]


def inputs(run: Run, config_map_name: str, code: Iterable[str] = ()) -> Inputs:
    """The spec, and the ConfigMaps with users' `code`."""
    names = list(dict.fromkeys(code))
    paths = [f"{_REWARDS_PATH}/{name}" for name in names]
    sources = {"spec": (config_map_name, SPEC_PATH)} | {
        f"rewards-{index}": pair for index, pair in enumerate(zip(names, paths, strict=True))
    }
    return Inputs(
        env={
            Env.RUN_FILE: f"{SPEC_PATH}/run.json",
            Env.RUN_DIR: storage.run_dir(run),
            **({Env.REWARD_PATH: ":".join(paths)} if paths else {}),
        },
        mounts=[mount(key, path, read_only=True) for key, (_, path) in sources.items()],
        volumes=[volume(key, {"configMap": {"name": name}}) for key, (name, _) in sources.items()],
    )


def shared_memory(run: Run) -> Json:
    return volume("shm", {"emptyDir": {"medium": "Memory", "sizeLimit": run.spec.workers.shared_memory_size}})


def scratch(run: Run, left_out: Collection[str] = ()) -> Inputs:
    return Inputs(
        env={},
        mounts=[*storage.mounts(run), mount("shm", "/dev/shm"), mount("scratch", "/tmp")],
        volumes=[
            *storage.volumes(run, left_out),
            shared_memory(run),
            volume("scratch", {"emptyDir": {}}),
        ],
    )


def sources(run: Run, *, with_checkpoint: bool) -> Inputs:
    """What other runs have made: the export of `spec.model.fromRun`, and the folder of `spec.resumeFrom`."""
    places: dict[str, tuple[str | None, str]] = {}
    env: dict[str, str] = {}
    if (origin := run.origin) and origin.url:
        env |= {Env.MODEL_URL: origin.url, Env.MODEL_DIR: storage.fetched_dir("model")}
    elif origin and origin.path:
        places[Env.MODEL_DIR] = (origin.claim_name, origin.path)
    source = run.spec.resume_from if with_checkpoint else None
    if source and is_url(source.folder):
        env |= {Env.RESUME_URL: literal(source.folder), Env.RESUME_DIR: storage.fetched_dir("resumed")}
    elif source:
        places[Env.RESUME_DIR] = (source.claim_name, source.folder)
    roots, mounts, volumes = storage.mount_paths(run), [], []
    for index, (variable, (claim, folder)) in enumerate(places.items()):
        if claim and claim not in roots:
            key, roots[claim] = f"source-{index}", f"{_SOURCE_PATH}-{index}"
            mounts.append(mount(key, roots[claim], read_only=True))
            volumes.append(volume(key, {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}))
        env[variable] = literal(f"{roots[claim]}/{folder}" if claim else folder)
    return Inputs(env, mounts, volumes)


def download_env(run: Run) -> Variables:
    secret = run.spec.hub.read_secret_name
    return {
        **QUIET,
        **storage.cache_env(run),
        **({"HF_TOKEN": from_secret(secret, "HF_TOKEN")} if secret else {}),
    }


def device_env(options: ContainerOptions, gpus: int) -> dict[str, str]:
    if gpus:
        return {}
    # NVIDIA's runtime shows every GPU of the node to a CUDA image that asked for none.
    return {"NVIDIA_VISIBLE_DEVICES": "void", **thread_env(options)}


def thread_env(options: ContainerOptions, processes: int = 1) -> dict[str, str]:
    """torch would start a thread for each core of the node. torchrun would leave each of several ranks a
    single thread, also for an offloaded optimiser."""
    amounts = options.resources and (options.resources.requests | options.resources.limits)
    if not amounts or "cpu" not in amounts:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, math.floor(parse_quantity(amounts["cpu"]) / processes)))}
