"""`grpo run`: trains on this machine, with the operator's planner."""

import asyncio
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from grpo_api.errors import InputError
from grpo_api.run import Run
from grpo_api.status import Status
from grpo_api.sweep import GRPOSweep, SweepStatus
from grpo_cli import manifests
from grpo_cli.manifests import FileArgument, SetOption
from grpo_cli.on_cpu import on_cpu
from grpo_cli.stored_runs import copy_records

if TYPE_CHECKING:
    from grpo_operator.local.runner import Place

_INTERRUPTED = 130


async def _train(run: Run, place: "Place", console: Console) -> Status:
    from grpo_cli.display import LiveView, logged_rewards, overview
    from grpo_operator.local.runner import run_here, signalled

    name, folder = run.metadata.name, place.run_dir
    with LiveView(console, name, folder, logged_rewards(folder)) as view:
        status = await run_here(run, place, signalled(), on_status=view.show, on_event=view.tell)
    copy_records(folder, place.companions)
    console.print(overview(name, status, logged_rewards(folder), folder))
    return status


async def _sweep(sweep: GRPOSweep, place: "Place", console: Console) -> SweepStatus:
    from grpo_cli.sweep_display import SweepView, leaderboard
    from grpo_operator.local.runner import signalled
    from grpo_operator.local.sweeps import sweep_here

    with SweepView(console, sweep.metadata.name) as view:
        status = await sweep_here(sweep, place, signalled(), on_status=view.show, on_event=view.tell)
    copy_records(place.run_dir, place.companions)
    console.print(leaderboard(sweep.metadata.name, status))
    return status


def _in_order(objects: list[Run | GRPOSweep]) -> list[Run | GRPOSweep]:
    """As in the file, but each after the run whose export it takes."""
    waiting, ordered = list(objects), []

    def awaited(obj: Run | GRPOSweep) -> set[str]:
        sources = (run.spec.model.from_run for run in manifests.runs_of(obj, ""))
        return {source.name for source in sources if source} & {each.metadata.name for each in waiting}

    while waiting:
        ordered.append(next((obj for obj in waiting if not awaited(obj)), waiting[0]))
        waiting.remove(ordered[-1])
    return ordered


def run(
    file: FileArgument,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="The run's folder, or with several runs the folder of theirs. Default: runs/NAME.",
            show_default=False,
        ),
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Use one process on the CPU, with the same batch.")
    ] = False,
    set_: SetOption = None,
) -> None:
    """Run a manifest on this machine, one run after the other. The same command again resumes it."""
    from grpo_operator.local.folders import earlier
    from grpo_operator.local.runner import Place

    manifest, console = manifests.load(file, set_), Console(highlight=False)
    objects = [on_cpu(obj, str(file)) if cpu else obj for obj in _in_order(manifest.objects)]
    if len({obj.metadata.name for obj in objects}) < len(objects):
        raise InputError(
            f"{file}: metadata.name: two runs would share a folder. Give each a name of its own."
        )
    if importlib.util.find_spec("trl") is None:
        raise InputError(
            "grpo run needs the trainer's libraries. Install the `trainer` extra, or run `make install`."
        )
    run_dirs = [
        folder if folder and len(objects) == 1 else (folder or Path("runs")) / obj.metadata.name
        for obj in objects
    ]
    for obj, run_dir in zip(objects, run_dirs, strict=True):
        manifests.refuse_retired(obj, str(file), earlier(run_dir, obj))
    for obj, run_dir in zip(objects, run_dirs, strict=True):
        work_dir = manifest.work_dir(manifests.runs_of(obj, str(file))[0])
        place = Place(run_dir, work_dir, run_dir.parent, dict(os.environ), manifest.companions)
        status: Status | SweepStatus
        copy_records(
            run_dir, manifest.companions
        )  # they tell whether it has saved, should it have been killed
        if isinstance(obj, Run):
            status = asyncio.run(_train(obj, place, console))
        else:
            status = asyncio.run(_sweep(obj, place, console))
        if status.phase != "Succeeded":
            raise typer.Exit(1 if status.is_final else _INTERRUPTED)
