"""What a trainer process is told by its pod."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from grpo_api.contract import Env
from grpo_api.pod_spec import in_pod
from grpo_api.run import Run
from grpo_api.service_keys import Keys, read_keys
from grpo_trainer.runtime.stored_pod import StoredPod
from grpo_trainer.storage.objects.pod_stores import PodStores
from grpo_trainer.storage.run_folder import RunFolder


def read_run(env: Mapping[str, str]) -> Run:
    """Raises NewerFormat if the spec has anything that this image does not know."""
    run = in_pod(Path(env[Env.RUN_FILE]).read_bytes())
    return with_model_in(run, env[Env.MODEL_DIR]) if Env.MODEL_DIR in env else run


def code_path(env: Mapping[str, str]) -> tuple[str, ...]:
    """The folders with users' rewards, environments and workflows."""
    return tuple(filter(None, env.get(Env.REWARD_PATH, "").split(":")))


def with_model_in(run: Run, folder: str) -> Run:
    spec = run.spec.model_copy(update={"model": run.spec.model.found_in(folder)})
    return run.model_copy(update={"spec": spec})


@dataclass(frozen=True)
class Pod:
    run: Run
    run_dir: Path
    attempt: int
    rank: int
    local_rank: int
    world_size: int
    progress_address: tuple[str, int]
    leader_address: tuple[str, int]
    resume_dir: Path | None
    sidecar_port: int | None
    weights_dir: Path | None
    reward_path: tuple[str, ...]
    sandbox_url: str | None
    sandbox_token: str | None = field(repr=False)
    reader_key: str | None = field(default=None, repr=False)
    pool_port: int | None = None
    pool_token: str | None = field(default=None, repr=False)
    service_keys: Keys = field(default_factory=dict, repr=False)
    stored: StoredPod | None = None
    """With object storage. `run_dir` is then the pod's own."""

    @property
    def is_first_in_folder(self) -> bool:
        """Whether this rank writes the files that every rank with the same `run_dir` reads."""
        return (self.local_rank if self.stored else self.rank) == 0

    def folder(self) -> RunFolder:
        return self.stored.folder if self.stored else RunFolder(self.run_dir, self.attempt, self.run.spec)

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> Self:
        run, stored = read_run(env), None
        if stores := PodStores.of(env, wait_seconds=None):
            is_first = env["LOCAL_RANK"] == "0"
            stored = StoredPod(stores, run.spec, int(env[Env.ATTEMPT]), is_first_in_pod=is_first)
        return cls(
            run=run,
            run_dir=Path(env[Env.RUN_DIR]),
            attempt=int(env[Env.ATTEMPT]),
            rank=int(env["RANK"]),
            local_rank=int(env["LOCAL_RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            progress_address=(env[Env.POD_IP], int(env[Env.PROGRESS_PORT])),
            leader_address=(env["MASTER_ADDR"], int(env[Env.LEADER_PORT])),
            resume_dir=Path(env[Env.RESUME_DIR]) if Env.RESUME_DIR in env else None,
            sidecar_port=int(env[Env.SIDECAR_PORT]) if Env.SIDECAR_PORT in env else None,
            weights_dir=Path(env[Env.WEIGHTS_DIR]) if Env.WEIGHTS_DIR in env else None,
            reward_path=code_path(env),
            sandbox_url=env.get(Env.SANDBOX_URL),
            sandbox_token=env.get(Env.SANDBOX_TOKEN),
            reader_key=env.get(Env.READER_KEY),
            pool_port=int(env[Env.POOL_PORT]) if Env.POOL_PORT in env else None,
            pool_token=env.get(Env.POOL_TOKEN),
            service_keys=read_keys(run.spec.service_keys, env),
            stored=stored,
        )
