import asyncio
import contextlib
import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from controller.passes import poll
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.progress_server import serve


def test_operator_reads_the_trainers_progress_and_no_number_that_is_not_finite():
    now = 0
    reporter = Reporter(attempt=2, clock=lambda: now)
    reporter.started(0, 5)
    reporter.stepped(1, {"reward": 0.5, "loss": 1.0, "kl": 0.1})
    now = 20
    reporter.stepped(2, {"loss": math.nan, "grad_norm": math.inf})
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serve(reporter, ("127.0.0.1", 0), world_size=1, token=None))
        stack.callback(server.shutdown)
        progress = asyncio.run(poll(server.server_address[1])).progress
    assert (progress.step, progress.reward, progress.eta_seconds, progress.metrics) == (
        2,
        0.5,
        30,
        {"kl": 0.1},
    )


def test_one_working_rank_keeps_the_run_alive_and_a_silent_one_is_named():
    now = 0
    first, second = (Reporter(1, rank, clock=lambda: now) for rank in (0, 1))
    now = 100
    second.beat()
    second.waiting("the router is down")
    first.hear(second.pulse())
    assert (first.report().idle_seconds, first.report().progress.waiting) == (0, "the router is down")
    now = 200
    report = first.report()
    assert (report.idle_seconds, report.silent_ranks, report.progress.waiting) == (100, [1], None)


GOOD = Reporter(attempt=1).report().model_dump_json(exclude_none=True)


@pytest.mark.parametrize(
    ("body", "is_taken"),
    [
        (GOOD, True),
        (GOOD.replace('"attempt"', '"newField":1,"attempt"'), True),
        (GOOD.replace('"step":0', '"step":0,"reward":NaN'), False),
        (GOOD + " " * 300_000, False),
        ("<html>", False),
    ],
    ids=["good", "newer", "nan", "huge", "not json"],
)
def test_only_a_valid_answer_is_taken(body, is_taken):
    async def main():
        async def answer(_):
            return web.Response(text=body)

        app = web.Application()
        app.router.add_get("/progress", answer)
        async with TestServer(app) as server:
            return await poll(server.port)

    assert (asyncio.run(main()) is not None) == is_taken
