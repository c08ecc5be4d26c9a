"""`grpo status`: where a run stands."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from grpo_api.base import Json
from grpo_api.kinds import SWEEP
from grpo_api.status import Status
from grpo_api.sweep import SweepStatus
from grpo_cli.targets import ContextOption, NamespaceOption, TargetArgument, local_folder, on_cluster

_WATCH_SECONDS = 1


def status(
    target: TargetArgument,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it until it ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as one line of JSON.")] = False,
) -> None:
    """Show a run's progress, or a sweep's leaderboard. Exits 1 if it has failed."""

    async def show() -> Status | SweepStatus:
        from grpo_operator.local.folders import load_object

        if (folder := local_folder(target, namespace, context)) is None:
            async with on_cluster(target, namespace, context) as run:
                return await _show(run.get, None, watch, as_json)

        async def read() -> Json:
            return load_object(folder).to_json()

        return await _show(read, folder, watch, as_json)

    if asyncio.run(show()).phase == "Failed":
        raise typer.Exit(1)


async def _show(
    read: Callable[[], Awaitable[Json]], folder: Path | None, watch: bool, as_json: bool
) -> Status | SweepStatus:
    from grpo_cli.display import LiveView, logged_rewards, overview

    def status_of(run: Json) -> Status:
        return Status.model_validate(run.get("status", {}))

    def rewards() -> list[float]:
        return logged_rewards(folder) if folder else []

    run = await read()
    name = run["metadata"]["name"]
    if run["kind"] == SWEEP:
        return await _show_sweep(read, name, watch, as_json)
    if watch:
        with LiveView(Console(highlight=False, stderr=as_json), name, folder, rewards()) as view:
            while not status_of(run).is_settled:
                view.show(status_of(run))
                await asyncio.sleep(_WATCH_SECONDS)
                run = await read()
    if as_json:
        print(json.dumps(run.get("status", {})))
    else:
        Console(highlight=False).print(overview(name, status_of(run), rewards(), folder))
    return status_of(run)


async def _show_sweep(
    read: Callable[[], Awaitable[Json]], name: str, watch: bool, as_json: bool
) -> SweepStatus:
    from grpo_cli.sweep_display import SweepView, leaderboard

    with SweepView(Console(highlight=False, stderr=as_json), name) as view:
        while not (found := SweepStatus.model_validate((await read()).get("status", {}))).is_final and watch:
            view.show(found)
            await asyncio.sleep(_WATCH_SECONDS)
    if as_json:
        print(json.dumps(found.to_json()))
    else:
        Console(highlight=False).print(leaderboard(name, found))
    return found
