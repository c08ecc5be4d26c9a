"""`grpo status`: where a run stands."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from grpo_api.base import Json
from grpo_api.status import Status
from grpo_cli.run import logged_rewards
from grpo_cli.targets import ContextOption, NamespaceOption, TargetArgument, local_folder, on_cluster

_WATCH_SECONDS = 1


def status(
    target: TargetArgument,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it until it ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show a run's phase, progress and saved models. Exits 1 if it has failed."""

    async def show() -> Status:
        from grpo_operator.local.runner import load_run

        if (folder := local_folder(target, namespace, context)) is None:
            async with on_cluster(target, namespace, context) as run:
                return await _show(run.get, None, watch, as_json)

        async def read() -> Json:
            return load_run(folder).to_json()

        return await _show(read, folder, watch, as_json)

    if asyncio.run(show()).phase == "Failed":
        raise typer.Exit(1)


async def _show(
    read: Callable[[], Awaitable[Json]], folder: Path | None, watch: bool, as_json: bool
) -> Status:
    from grpo_cli.display import LiveView, overview

    def status_of(run: Json) -> Status:
        return Status.model_validate(run.get("status", {}))

    def rewards() -> list[float]:
        return logged_rewards(folder) if folder else []

    run = await read()
    name = run["metadata"]["name"]
    if watch:
        with LiveView(Console(highlight=False, stderr=as_json), name, folder, rewards()) as view:
            while not status_of(run).is_settled:
                view.show(status_of(run))
                await asyncio.sleep(_WATCH_SECONDS)
                run = await read()
    if as_json:
        print(json.dumps(run.get("status", {}), indent=2))
    else:
        Console(highlight=False).print(overview(name, status_of(run), rewards(), folder))
    return status_of(run)
