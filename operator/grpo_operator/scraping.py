"""Answers Prometheus.

The client library makes an object of each sample at each scrape, which takes many seconds for a fleet. So
the runs' lines are written here, and kept for as long as they cannot change.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ValidationError

from grpo_api.status import Status
from grpo_operator.cluster import Key
from grpo_operator.metrics import FAMILIES, samples

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
# Between two turns of the passes. With many more turns, a busy operator answers too late for Prometheus.
_RUNS_AT_ONCE, _LINES_AT_ONCE = 50, 5000

_Lines = dict[str, str]
"""By family."""


class _Stored(BaseModel):
    status: Status = Status()


def _stands_still(status: Status) -> bool:
    """Whether no sample depends on the time."""
    holds_nodes = (status.goodput and status.goodput.accruing) or (status.gpu_usage and status.gpu_usage.gpus)
    return not holds_nodes and status.phase not in ("Running", "Restarting")


def _lines(key: Key, status: Status, now: datetime) -> _Lines:
    lines, run = _Lines(), f'namespace="{key.namespace}",kind="{key.kind}",run="{key.name}"'
    for name, label, value in samples(status, now):
        if value is not None:
            own = "" if label is None else f',{FAMILIES[name][0]}="{label.translate(_ESCAPES)}"'
            lines[name] = f"{lines.get(name, '')}grpo_run_{name}{{{run}{own}}} {float(value)!r}\n"
    return lines


class Exporter:
    def __init__(self) -> None:
        self.runs: Callable[[], Mapping[Key, bytes]] = dict
        """Gives the runs to export, as JSON."""
        self._kept: dict[Key, tuple[bytes, _Lines]] = {}

    async def _of_each_run(self) -> list[_Lines]:
        runs, now, found = self.runs(), datetime.now(UTC), []
        self._kept = {key: kept for key, kept in self._kept.items() if runs.get(key) is kept[0]}
        for key, text in runs.items():
            if kept := self._kept.get(key):
                found.append(kept[1])
                continue
            try:
                status = _Stored.model_validate_json(text).status
            except ValidationError:
                continue  # its own reconcile reports it
            found.append(lines := _lines(key, status, now))
            if _stands_still(status):
                self._kept[key] = text, lines
            if len(found) % _RUNS_AT_ONCE == 0:
                await asyncio.sleep(0)  # passes go on meanwhile
        return found

    async def text(self) -> AsyncIterator[bytes]:
        yield generate_latest()
        runs = await self._of_each_run()
        for name, (_, meaning) in FAMILIES.items() if runs else ():
            kind = "counter" if name.endswith("_total") else "gauge"
            yield f"# HELP grpo_run_{name} {meaning}\n# TYPE grpo_run_{name} {kind}\n".encode()
            for first in range(0, len(runs), _LINES_AT_ONCE):
                yield "".join(lines.get(name, "") for lines in runs[first : first + _LINES_AT_ONCE]).encode()
                await asyncio.sleep(0)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        response.enable_compression()
        await response.prepare(request)
        async for part in self.text():
            await response.write(part)
        return response

    @asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator[None]:
        (app := web.Application()).router.add_get("/metrics", self._answer)
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
        try:
            await web.TCPSite(runner, port=port).start()
            yield
        finally:
            await runner.cleanup()
