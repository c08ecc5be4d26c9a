"""Drives the operator's reconciler and its polling against stand-ins on loopback."""

import asyncio
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from controller.world import World
from grpo_operator import parsing
from grpo_operator.cluster import Key, WebhookUnavailable
from grpo_operator.polling import fetch_report
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings


@dataclass
class ApiServer:
    world: World
    is_webhook_down: bool = False

    async def get_run(self, key, *, fresh):
        return self.world.run.to_json()

    async def observe(self, run, *, fresh):
        return self.world.observed()

    async def pods(self, key, component):
        return self.world.observed().pods(component)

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


async def poll(port):
    pod = {
        "metadata": {"name": "pod"},
        "spec": {"containers": [{"ports": [{"name": "progress", "containerPort": port}]}]},
        "status": {
            "podIP": "127.0.0.1",
            "containerStatuses": [{"name": "pytorch", "state": {"running": {}}}],
        },
    }
    async with aiohttp.ClientSession() as session:
        return await fetch_report(session, parsing.pod(pod))
