"""Starts the pods of a Job or a Deployment on this machine."""

import base64
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from grpo_api.base import Json
from grpo_api.contract import Env, log_path, server_log_path
from grpo_api.errors import InputError
from grpo_api.literal_secrets import variables_from_secrets
from grpo_api.object_storage import is_url
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.backends.job import JOB_INDEX
from grpo_operator.local import machine
from grpo_operator.local.containers import launch
from grpo_operator.local.machine import LOOPBACK, Ports
from grpo_operator.local.pods import Container, LocalPod
from grpo_operator.local.processes import Process
from grpo_operator.local.restarts import Restarting
from grpo_operator.resources import pool, sandbox

Objects = Mapping[tuple[str, str], Json]
"""By kind and name."""


def files_of(obj: Json) -> dict[str, bytes]:
    """Of a ConfigMap or a Secret."""
    encoded, plain = ("data", "stringData") if obj["kind"] == "Secret" else ("binaryData", "data")
    try:
        files = {key: base64.b64decode(value) for key, value in (obj.get(encoded) or {}).items()}
    except (ValueError, TypeError):
        who = f"{obj['kind']} {obj['metadata']['name']}"
        raise InputError(f"{who}: {encoded} must be base64. Or use {plain}.") from None
    return files | {key: str(value).encode() for key, value in (obj.get(plain) or {}).items()}


def _attempt_of(obj: Json) -> int:
    return int(obj["metadata"]["labels"].get(naming.ATTEMPT_LABEL, 0))


@dataclass
class Node:
    run: Run
    run_dir: Path
    work_dir: Path
    """Where relative paths start, and where a ConfigMap's files are looked for if the manifest has none."""
    scratch: Path
    shell: Mapping[str, str]
    lock: int
    model_dir: Path | None = None
    """The export that spec.model.fromRun stands for, unless that is in object storage."""
    ports: Ports = field(default_factory=Ports)

    def __post_init__(self) -> None:
        self._from_secrets = set(variables_from_secrets(self.run.spec.to_json()))
        self._sandbox_port = self.ports.take()
        self._pool_ports: defaultdict[int, int] = defaultdict(self.ports.take)
        """Rank 0's, by attempt."""
        self._gpu_users: dict[str, Container | None] = dict.fromkeys(machine.gpus(self.shell))

    def _gpus_of(self, container: Json) -> int:
        limits = container.get("resources", {}).get("limits", {})
        return sum(int(limits.get(name, 0)) for name in pool.gpu_resource_names(self.run))

    def _free_gpus(self, owner: Json, pods: int) -> Iterator[str] | None:
        """None unless there are enough for that many pods of a Job or a Deployment."""
        spec = owner["spec"]["template"]["spec"]
        needed = pods * sum(map(self._gpus_of, [*spec.get("initContainers", ()), *spec["containers"]]))
        free = [gpu for gpu, user in self._gpu_users.items() if user is None or user.ended]
        return iter(free) if needed <= len(free) else None

    def start_job(self, job: Json, objects: Objects) -> list[LocalPod]:
        """No pods, for as long as the GPUs that they need are taken."""
        count, attempt = job["spec"].get("parallelism", 1), _attempt_of(job)
        if (gpus := self._free_gpus(job, count)) is None:
            return []
        master_port, pods = self.ports.take(), []
        ports, source = [self.ports.take() for _ in range(count)], self.run.spec.resume_from
        for index, port in enumerate(ports):
            overrides: dict[str, str] = {
                "PET_MASTER_ADDR": LOOPBACK,
                "PET_MASTER_PORT": str(master_port),
                "PET_NODE_RANK": str(index),
                Env.PROGRESS_PORT: str(port),
                Env.LEADER_PORT: str(ports[0]),
                Env.SIDECAR_PORT: str(self.ports.take()),
                Env.POOL_PORT: str(self._pool_ports[attempt]),
            }
            if source and not is_url(source.folder):
                overrides[Env.RESUME_DIR] = source.folder
            if self.model_dir:
                overrides[Env.MODEL_DIR] = str(self.model_dir)
            if sandbox.is_managed(self.run):
                overrides[Env.SANDBOX_URL] = f"http://{LOOPBACK}:{self._sandbox_port}"
            logs = self.run_dir / (log_path(attempt, index) if attempt else f"logs/{job['metadata']['name']}")
            pods.append(self._start(job, index, port, overrides, logs, objects, gpus))
        return pods

    def start_pool(self, deployment: Json, objects: Objects) -> list[LocalPod]:
        """No servers, for as long as the GPUs that they need are taken."""
        count, attempt = deployment["spec"]["replicas"], _attempt_of(deployment)
        if (gpus := self._free_gpus(deployment, count)) is None:
            return []
        pods = []
        for index in range(count):
            port, logs = self.ports.take(), self.run_dir / server_log_path(attempt, index)
            overrides: dict[str, str] = {
                Env.POOL_URL: f"http://{LOOPBACK}:{self._pool_ports[attempt]}",
                Env.SERVER_PORT: str(port),
                Env.SIDECAR_PORT: str(self.ports.take()),
            }
            pods.append(self._start(deployment, index, port, overrides, logs, objects, gpus, restarts=True))
        return pods

    def start_router(self, deployment: Json, objects: Objects) -> LocalPod:
        """One replica is enough on one machine."""
        overrides: dict[str, str] = {Env.SANDBOX_PORT: str(self._sandbox_port)}
        return self._start(
            deployment, 0, self._sandbox_port, overrides, self.run_dir / "logs", objects, iter(())
        )

    def _start(
        self,
        owner: Json,
        index: int,
        port: int,
        overrides: dict[str, str],
        logs: Path,
        objects: Objects,
        gpus: Iterator[str],
        *,
        restarts: bool = False,
    ) -> LocalPod:
        """`restarts` is about the main container. Sidecars always do."""
        template, home = owner["spec"]["template"], Path(tempfile.mkdtemp(dir=self.scratch))
        volumes = {
            v["name"]: self._volume(v, home, objects)
            for v in template["spec"]["volumes"]
            if v["name"].startswith("grpo-")
        }

        def look_up(source: Json) -> str | None:
            for key, kind in (("secretKeyRef", "Secret"), ("configMapKeyRef", "ConfigMap")):
                if key in source and (found := objects.get((kind, source[key].get("name")))):
                    return files_of(found).get(source[key].get("key"), b"").decode()
            return None

        def start(container: Json, *, restarts: bool) -> Container:
            name, result = container["name"], home / f"{container['name']}.result"
            taken = list(islice(gpus, self._gpus_of(container)))
            devices = {"CUDA_VISIBLE_DEVICES": ",".join(taken)}
            here: dict[str, str] = {
                **({} if self.run.spec.storage.url else {Env.RUN_DIR: str(self.run_dir)}),
                Env.POD_IP: LOOPBACK,
                Env.RESULT_FILE: str(result),
            }
            shell = {**machine.defaults(self.run.spec), **self.shell, **devices}
            what = launch(
                container,
                shell=shell,
                overrides={**overrides, **here},
                volumes=volumes,
                look_up=look_up,
                from_secrets=self._from_secrets,
            )
            log = logs / f"{name}.log"
            spawn = partial(Process, name, what, cwd=self.work_dir, log=log, result=result, lock=self.lock)
            started = Restarting(spawn) if restarts else spawn()
            self._gpu_users |= dict.fromkeys(taken, started)
            return started

        sidecars = [
            start(container, restarts=True) for container in template["spec"].get("initContainers", ())
        ]
        main = template["spec"]["containers"][0]
        metadata = {
            "name": f"{owner['metadata']['name']}-{index}",
            "labels": template["metadata"]["labels"],
            "annotations": {JOB_INDEX: str(index)},
            "ownerReferences": [{"uid": owner["metadata"]["uid"]}],
        }
        return LocalPod(
            metadata,
            main.get("ports", [{}])[0] | {"containerPort": port},
            start(main, restarts=restarts),
            sidecars,
            template["spec"],
            home,
        )

    def _volume(self, volume: Json, home: Path, objects: Objects) -> Path:
        folder: Path = home / volume["name"]
        folder.mkdir()
        if "configMap" in volume:
            if (found := objects.get(("ConfigMap", volume["configMap"]["name"]))) is None:
                return self.work_dir
            for name, content in files_of(found).items():
                (folder / Path(name).name).write_bytes(content)
        return folder
