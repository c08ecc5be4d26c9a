"""`grpo logs`: the output of one container of a run."""

import asyncio
import codecs
import sys
import time
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from grpo_api.contract import log_path, server_log_path
from grpo_api.errors import InputError
from grpo_api.kinds import SWEEP
from grpo_api.status import Status
from grpo_cli.targets import (
    ClusterRun,
    ContextOption,
    NamespaceOption,
    TargetArgument,
    local_folder,
    on_cluster,
)


class Part(StrEnum):
    trainer = "trainer"
    vllm = "vllm"
    pool = "pool"
    sandbox = "sandbox"
    preflight = "preflight"


def _container(part: Part) -> str:
    from grpo_operator.resources import jobs, sandbox, trainer, vllm

    modules = {Part.trainer: trainer, Part.sandbox: sandbox, Part.preflight: jobs}
    return str(modules.get(part, vllm).CONTAINER)


def _printer() -> Callable[[bytes], None]:
    from grpo_cli.display import printable

    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(chunk: bytes) -> None:
        sys.stdout.write(printable(decoder.decode(chunk)))
        sys.stdout.flush()

    return write


def logs(
    target: TargetArgument,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    part: Annotated[Part, typer.Option("--container", "-c", help="Whose output.")] = Part.trainer,
    pod: Annotated[
        int, typer.Option(min=0, metavar="N", help="Which pod, or which server of a pool, from 0.")
    ] = 0,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the attempt ends.")
    ] = False,
) -> None:
    """Print the log of a run's newest attempt."""
    if folder := local_folder(target, namespace, context):
        _from_folder(folder, part, pod, follow)
        return

    async def stream() -> None:
        async with on_cluster(target, namespace, context) as run:
            await _from_cluster(run, part, pod, follow)

    asyncio.run(stream())


def _from_folder(folder: Path, part: Part, pod: int, follow: bool) -> None:
    from grpo_operator.local.folders import load_run

    def status() -> Status:
        return load_run(folder).status or Status()

    def number(found: Status) -> int | None:
        return found.attempt.number if found.attempt else None

    if pod and part in (Part.sandbox, Part.preflight):
        raise InputError(f"--pod: a run on this machine has one {part} log. Remove it.")
    attempt = number(status())
    of_attempt = server_log_path if part is Part.pool else log_path
    parent = "logs" if part is Part.sandbox or attempt is None else of_attempt(attempt, pod)
    file = folder / parent / f"{_container(part)}.log"
    if part is Part.preflight:
        found = [log for name in ("hub", "check") for log in folder.glob(f"logs/*-{name}-*/{file.name}")]
        file = max(found, key=lambda log: log.stat().st_mtime, default=file)
    if not file.exists():
        raise InputError(f"{folder}: pod {pod} has no {part} log. Check --pod and --container.")
    write = _printer()
    with file.open("rb") as log:
        while True:
            now = status()
            while chunk := log.read(2**16):
                write(chunk)
            if not (follow and now.phase == "Running" and number(now) == attempt):
                return
            time.sleep(0.5)


async def _from_cluster(run: ClusterRun, part: Part, index: int, follow: bool) -> None:
    import aiohttp

    from grpo_api.validation import parse_run
    from grpo_operator import attempts, naming, parsing
    from grpo_operator.kinds import KINDS
    from grpo_operator.observed import Observed

    if (found := await run.get())["kind"] == SWEEP:
        raise InputError(f"{run.name}: this is a sweep. Name one of its runs, which `grpo status` lists.")
    parsed = parse_run(found, run.name)
    status, query = parsed.status or Status(), {"labelSelector": f"{naming.UID_LABEL}={parsed.metadata.uid}"}
    listed = await run.api.call("GET", KINDS["Pod"].path(run.namespace), query=query)
    observed = Observed(tuple(map(parsing.pod, listed["items"])))
    if part is Part.sandbox:
        pods = observed.pods("sandbox")
    elif part is Part.preflight:
        pods = observed.pods("preflight")
    elif part is Part.pool:
        pods = [pod for pod in observed.pods("pool") if not pod.is_deleting]
    else:
        pods = attempts.pods_of(status.attempt, observed) if status.attempt else []
    if index >= len(pods):
        kept = part is not Part.pool and status.start_time and status.storage
        where = ""
        if kept:
            place = f"{kept.url}/logs" if kept.url else f"{kept.folder}/logs on the claim {kept.claim_name}"
            where = f" The trainer's logs are kept in {place}."
        raise InputError(
            f"{run.name}: it is {status.phase}, with {len(pods)} such pods, so no pod {index}.{where}"
        )
    path = KINDS["Pod"].path(run.namespace, pods[index].name) + "/log"
    options = {"container": _container(part), "follow": str(follow).lower()}
    write = _printer()
    async with run.api.open(
        "GET", path, query=options, timeout=aiohttp.ClientTimeout(connect=30)
    ) as response:
        async for chunk in response.content.iter_any():
            write(chunk)
