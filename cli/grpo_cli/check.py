"""`grpo validate` and `grpo render`: what can be said of a manifest with no data and no cluster."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from grpo_api.errors import InputError
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.status import Origin, Status
from grpo_api.yaml_files import dump_documents
from grpo_cli import manifests
from grpo_cli.manifests import FileArgument, SetOption

_PLACEHOLDER_UID = "00000000-0000-0000-0000-000000000000"


class BackendChoice(StrEnum):
    PyTorchJob = "PyTorchJob"
    JobSet = "JobSet"
    Job = "Job"


def summary(spec: RunSpec) -> str:
    if not isinstance(spec, GRPORunSpec):
        unit = "transitions" if spec.kind == "RetrieverRun" else "sequences"
        return f"Batch: {spec.step_size} {unit}. GPUs: {spec.total_gpus}."
    generations, what = spec.algorithm.generations, "episodes" if spec.has_episodes else "completions"
    total = sum(source.weight for source in spec.mixture or ())
    shares = ", ".join(f"{source.name} {100 * source.weight / total:.3g}%" for source in spec.mixture or ())
    pool = spec.rollout.pool
    engine = f"Pool of {pool.replicas}" if pool else spec.engine
    return (f"Sources: {shares}. " if shares else "") + (
        f"Batch: {spec.batch_size} {what} ({spec.batch_size // generations} x {generations}). "
        f"Engine: {engine}. GPUs: {spec.total_gpus}."
    )


def validate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="Manifests.", show_default=False)],
    set_: SetOption = None,
) -> None:
    """Check manifests as the API server would. It needs no data and no cluster."""
    errors = []
    for file in files:
        try:
            for run in manifests.load_new(file, set_).runs:
                print(f"{file}: {run.metadata.name} is valid. {summary(run.spec)}")
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError("\n".join(errors))


def render(
    file: FileArgument,
    backend: Annotated[
        BackendChoice | None, typer.Option(help="The workload. Default: the spec's, or PyTorchJob.")
    ] = None,
    set_: SetOption = None,
) -> None:
    """Print the objects of the first attempt, as YAML."""
    from grpo_operator.plan import first_objects
    from grpo_operator.settings import Settings

    for run in manifests.load_new(file, set_).runs:
        metadata = run.metadata.model_copy(update={"uid": run.metadata.uid or _PLACEHOLDER_UID})
        chosen = backend.value if backend else run.spec.workers.backend or "PyTorchJob"
        status = None
        if source := run.spec.model.from_run:  # which claim and which step is known only once that has ended
            unknown = Origin(
                run=run.spec.model.label, step=0, claim_name=f"claim-of-{source.name}", path="export"
            )
            status = Status(origin=unknown)
        placed = run.model_copy(update={"metadata": metadata, "status": status})
        objects = first_objects(placed, chosen, Settings.from_environment(os.environ))
        # The garbage collector would delete whatever names an owner that is not there.
        if not run.metadata.uid:
            for obj in objects:
                obj["metadata"].pop("ownerReferences", None)
        # A manifest is UTF-8 whatever the terminal's encoding is.
        sys.stdout.buffer.write(f"---\n{dump_documents(objects)}".encode())
