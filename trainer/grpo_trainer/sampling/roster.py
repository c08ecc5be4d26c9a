"""Rank 0's list of the run's servers. Each announces itself, so nobody asks Kubernetes or DNS for them."""

import asyncio
import logging
from collections import Counter

from aiohttp import web
from pydantic import ValidationError

from grpo_trainer.sampling.wire import GIVEN_UP, SERVERS_PATH, Listing, ServerReport

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 15


class Roster:
    def __init__(self, *, mismatches_borne: int) -> None:
        """Up to `mismatches_borne` servers may disagree with the learner before the first agrees."""
        self._mismatches_borne = mismatches_borne
        self._servers: dict[str, ServerReport] = {}
        self._silence = Counter[str]()
        self._has_served, self._wrong, self._last_problem = False, dict[str, str](), ""
        self._totals = dict.fromkeys(("seconds", "idle_seconds", "lost"), 0.0)
        self._taken: dict[str, float] = {}

    def routes(self) -> list[web.RouteDef]:
        return [web.get(SERVERS_PATH, self._list), web.post(SERVERS_PATH, self._hear)]

    async def run(self) -> None:
        """Forgets the servers that fall silent. Goes on until it is cancelled."""
        while True:
            # It counts its own ticks, so a pause of this process is not taken for the loss of every server.
            await asyncio.sleep(1)
            self._silence.update(self._servers.keys())
            for url in [url for url, ticks in self._silence.items() if ticks > _SILENT_SECONDS]:
                self._note_end(self._servers.pop(url), f"nothing was heard of it for {_SILENT_SECONDS} s")
                del self._silence[url]

    def _note_end(self, before: ServerReport, problem: str) -> None:
        if before.state == "serving":
            self._totals["lost"] += 1
            self._last_problem = problem
            logger.warning("The server at %s is lost: %s", before.url, problem)

    def note(self, report: ServerReport) -> None:
        before = self._servers.get(report.url)
        if before and before.id != report.id:
            self._note_end(before, "it has restarted")
            before = None
        if before:
            self._totals["seconds"] += report.seconds - before.seconds
            self._totals["idle_seconds"] += report.idle_seconds - before.idle_seconds
            if report.state != "serving":
                self._note_end(before, report.problem)
        if report.state == "serving" and not (before and before.state == "serving"):
            logger.info("The server at %s serves, with the weights of step %s", report.url, report.version)
            self._has_served = True
        if report.state in GIVEN_UP:
            self._last_problem = report.problem
        if report.state == "wrong":  # by URL, so that one bad machine counts once however often it restarts
            self._wrong[report.url] = report.problem
        self._servers[report.url], self._silence[report.url] = report, 0

    def listing(self) -> Listing:
        is_hopeless = not self._has_served and len(self._wrong) > self._mismatches_borne
        return Listing(
            servers=list(self._servers.values()),
            last_problem=self._last_problem,
            mismatch=next(iter(self._wrong.values())) if is_hopeless else None,
        )

    def take_metrics(self) -> dict[str, float]:
        """Any one thread may call it, so the learner need not queue behind a burst of requests."""
        now, before = dict(self._totals), self._taken
        totals, self._taken = {name: now[name] - before.get(name, 0) for name in now}, now
        totals["idle_seconds"] = min(max(totals["idle_seconds"], 0), totals["seconds"])
        totals["ready"] = sum(server.state == "serving" for server in self._servers.copy().values())
        return {f"samplers/{name}": round(value, 3) for name, value in totals.items()}

    async def _list(self, _: web.Request) -> web.Response:
        return web.json_response(text=self.listing().model_dump_json())

    async def _hear(self, request: web.Request) -> web.Response:
        try:
            self.note(ServerReport.model_validate_json(await request.read()))
        except ValidationError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        return web.Response()
