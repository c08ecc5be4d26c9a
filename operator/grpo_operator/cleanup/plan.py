"""Keeps a Job in readiness for each run whose folder in object storage is to go with it.

The operator has no credentials, and a finalizer would hold a deletion while the operator is down. So the Job
is made while the run exists, with no pod and no owner, and is given its pod afterwards.
"""

from grpo_api import GROUP
from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.draft import Draft
from grpo_operator.resources import jobs, pods, runtime, storage
from grpo_operator.settings import Settings

KIND_ANNOTATION = f"{GROUP}/run-kind"
STARTED_ANNOTATION = f"{GROUP}/started"
_LOG_KEPT_SECONDS = 3600


def objects(run: Run, settings: Settings) -> list[Json]:
    chosen = run.spec.storage
    if not (chosen.url and chosen.when_deleted == "Delete"):
        return []
    labels = naming.labels(run, "cleanup")
    work = jobs.Work(jobs.tidy_options(run), settings.cpu_image, ["grpo_trainer.tidy", "--everything"])
    # It mounts nothing of the run's, which has gone by the time that it starts.
    scratch = runtime.Inputs(
        env={Env.RUN_DIR: storage.run_dir(run)},
        mounts=[pods.mount("scratch", "/tmp")],
        volumes=[pods.volume("scratch", {"emptyDir": {}})],
    )
    template = jobs.pod_template(run, labels, work, [scratch], settings)
    # Not `suspend`, which Kueue lifts when it manages all Jobs.
    spec = {"parallelism": 0, "completions": 1, "ttlSecondsAfterFinished": _LOG_KEPT_SECONDS}
    name = naming.child_name(run, f"cleanup-{naming.digest(template, 4)}")
    job = naming.child(run, "Job", name, labels, {"spec": spec | {"template": template}}, owned=False)
    return [naming.annotated(job, KIND_ANNOTATION, run.kind)]


def advance(draft: Draft) -> None:
    wanted = objects(draft.run, draft.settings)
    names = {job["metadata"]["name"] for job in wanted}
    draft.create_missing(wanted)
    draft.delete(job for job in draft.observed.of("cleanup") if job.name not in names)
