"""What rank 0 answers to a poll, in the place of the operator's HTTP session."""

from contextlib import asynccontextmanager
from functools import cache
from types import SimpleNamespace

from grpo_api.reports import ProgressReport
from grpo_api.status import Progress

_ODDS = {"answers": 12, "lost polls": 3, "idle answers": 1, "answers of the attempt before": 1}


def address(attempt):
    return f"10.0.0.{attempt}"


@cache
def _report(attempt, step, idle):
    progress = Progress(step=step, total_steps=1, activity="updating")
    return ProgressReport(attempt=attempt, idle_seconds=idle, progress=progress).model_dump_json().encode()


class Ranks:
    def __init__(self, chance, seen):
        self._chance, self._seen = chance, seen

    @asynccontextmanager
    async def request(self, _, url, **__):
        (what,) = self._chance.choices(list(_ODDS), list(_ODDS.values()))
        self._seen[what] += 1
        if what == "lost polls":
            raise TimeoutError
        attempt = max(int(url.host.rpartition(".")[2]) - (what == "answers of the attempt before"), 1)

        async def chunks():
            yield _report(attempt, self._chance.randrange(2), 100 * (what == "idle answers"))

        yield SimpleNamespace(content=SimpleNamespace(iter_any=chunks))
