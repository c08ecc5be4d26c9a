"""The Jobs of preflight. None asks for a GPU."""

from collections.abc import Collection
from typing import Literal

from grpo_api.base import Json
from grpo_api.pods import Resources
from grpo_api.run import Run
from grpo_operator.resources import jobs, reader, runtime, sandbox, service_keys, storage
from grpo_operator.settings import Settings

Part = Literal["hub", "check", "layout"]
_MODULE = "grpo_trainer.preflight"


def job_objects(run: Run, part: Part, name: str, settings: Settings, unplaced: Collection[str]) -> list[Json]:
    """The `unplaced` claims are not mounted: their volumes could be made on a node that has no GPU."""
    spec, seconds = run.spec, run.spec.preflight.timeout_seconds
    if part == "hub":
        work = jobs.Work(
            jobs.publisher_options(run),
            settings.cpu_image,
            [_MODULE, "--hub"],
            env=jobs.write_token(run),
            deadline_seconds=seconds,
            reaches_storage=False,
        )
        return jobs.built(
            run, "preflight", name, work, [runtime.scratch(run, storage.mount_paths(run))], settings
        )
    modest = Resources(requests={"cpu": "100m", "memory": "2Gi"})
    work = jobs.Work(
        jobs.inherit(run, jobs.WORKER_SETTINGS, spec.preflight, modest),
        settings.cpu_image,
        [
            _MODULE,
            *["--no-volume"] * (storage.claim_name(run) in unplaced),
            *["--layout"] * (part == "layout"),
        ],
        env={
            **runtime.download_env(run),
            **(sandbox.client_env(run) if spec.runs_code else {}),
            **reader.client_env(run),
            **service_keys.client_env(run, spec.service_keys),
        },
        code=spec.config_maps,
        deadline_seconds=seconds,
    )
    folders = [runtime.scratch(run, unplaced), runtime.sources(run, with_checkpoint=part == "check")]
    return jobs.built(run, "preflight", name, work, folders, settings)
