"""Whole passes, against an API server and a pod that are played here."""

import asyncio
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from controller.test_side_jobs import MATH, Busy
from controller.world import World
from grpo_operator.cluster import Key, WebhookUnavailable
from grpo_operator.observed import Observed
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings


@dataclass
class ApiServer:
    world: World
    is_webhook_down: bool = False

    async def get_run(self, key, *, fresh):
        return self.world.run.to_json()

    async def observe(self, run, *, fresh):
        return Observed(tuple(self.world.objects))

    async def trainer_pods(self, key):
        return self.world.of("Pod", "trainer")

    async def create(self, obj):
        if self.is_webhook_down:
            raise WebhookUnavailable("failed calling webhook")
        return True

    async def write_status(self, run, status):
        self.world.run = self.world.run.model_copy(update={"status": status})

    async def record(self, run, event):
        pass


def reconcile(server, answer):
    """One pass, in which rank 0 gives that answer."""

    async def progress(_):
        return web.json_response(answer)

    async def main():
        app = web.Application()
        app.router.add_get("/progress", progress)
        async with TestServer(app) as rank, aiohttp.ClientSession() as http:
            for pod in server.world.of("Pod", "trainer"):
                pod["spec"] = {"containers": [{"ports": [{"name": "progress", "containerPort": rank.port}]}]}
                pod["status"]["podIP"] = rank.host
            await Reconciler(server, Settings(), http, lambda: server.world.now).reconcile(
                Key("team", "demo")
            )

    asyncio.run(main())
    return server.world.status


def test_progress_of_a_newer_format_is_refused_in_the_status_and_restarts_nothing():
    world = World()
    world.start()
    answer = world.progress(3).to_json()
    status = reconcile(ApiServer(world), answer | {"formatVersion": 99})
    stalled = status.condition("Stalled")
    assert (status.phase, status.progress) == ("Running", None)
    assert (stalled.status, stalled.reason, "Upgrade" in stalled.message) == ("Unknown", "NewerFormat", True)
    status = reconcile(ApiServer(world), answer)
    assert (status.progress.step, status.condition("Stalled").status) == (3, "False")


def test_webhook_that_is_down_holds_up_no_status_and_costs_no_benchmark():
    world = Busy(benchmarks=MATH, restarts={"limit": 0}).save(1)
    world.step()
    status = reconcile(ApiServer(world, is_webhook_down=True), world.progress(2, exports=[1]).to_json())
    assert (status.progress.step, status.failed_benchmarks) == (2, 0)
    assert status.condition("Benchmarked").reason == "WebhookUnavailable"
