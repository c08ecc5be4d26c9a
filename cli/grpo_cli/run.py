"""`grpo run`: trains on this machine, with the operator's planner."""

import asyncio
import importlib.util
import json
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from grpo_api.errors import InputError
from grpo_api.spec import GRPORunSpec
from grpo_cli import manifests
from grpo_cli.manifests import FileArgument, SetOption

_INTERRUPTED = 130


def _on_cpu(spec: GRPORunSpec) -> list[str]:
    """The changes that put the run in one process on the CPU, with the same batch."""
    processes, per_generation = spec.workers.world_size, spec.trainer_args.steps_per_generation
    unset = ("rollout.gpus", "rollout.tensorParallel", "model.dtype", "model.attention", "training.offload")
    return [
        "workers.nodes=1",
        "workers.gpus=0",
        "rollout.engine=Transformers",
        "training.sharding=DDP",
        f"training.gradientAccumulationSteps={spec.training.gradient_accumulation_steps * processes}",
        *([f"trainerArgs.steps_per_generation={per_generation * processes}"] if per_generation else []),
        *(f"{field}=null" for field in (*unset, "evaluation.gpus")),
        *(f"benchmarks.{index}.gpus=null" for index in range(len(spec.benchmarks))),
    ]


def _work_dir(file: Path, spec: GRPORunSpec) -> Path:
    """Relative paths start at the manifest, unless they lead somewhere only from the current folder."""
    paths = [path for path in (spec.dataset.path, spec.model.name) if path]
    only_from_here = any(Path(path).exists() and not (file.parent / path).exists() for path in paths)
    return Path.cwd() if only_from_here else file.parent


def logged_rewards(folder: Path) -> list[float]:
    file = folder / "metrics.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith("}")]
    return [row["reward"] for row in rows if row.get("reward") is not None]


def run(
    file: FileArgument,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", help="The run's folder. Defaults to runs/NAME.", show_default=False),
    ] = None,
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Use one process on the CPU, with the same batch.")
    ] = False,
    set_: SetOption = None,
) -> None:
    """Run a manifest on this machine. The same command again resumes it."""
    from grpo_cli.display import LiveView, overview
    from grpo_operator.local.runner import run_here

    manifest = manifests.load(file, set_)
    if cpu:
        manifest = manifests.load(file, [*(set_ or ()), *_on_cpu(manifest.only_run().spec)])
    chosen = manifest.only_run()
    if importlib.util.find_spec("trl") is None:
        raise InputError(
            "grpo run needs the trainer's libraries. Install the `trainer` extra, or run `make install`."
        )
    name, console = chosen.metadata.name, Console(highlight=False)
    folder = folder or Path("runs", name)
    with LiveView(console, name, folder, logged_rewards(folder)) as view:
        status = asyncio.run(
            run_here(
                chosen,
                manifest.companions,
                run_dir=folder,
                work_dir=_work_dir(file, chosen.spec),
                shell=dict(os.environ),
                on_status=view.show,
                on_event=view.tell,
            )
        )
    console.print(overview(name, status, logged_rewards(folder), folder))
    if status.phase != "Succeeded":
        raise typer.Exit(1 if status.is_final else _INTERRUPTED)
