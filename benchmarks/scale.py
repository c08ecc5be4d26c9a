"""One operator with 10,000 runs on the test cluster, of which 1,000 answer its polls.

    tests/cluster/bin/with-cluster.sh .venv/bin/python benchmarks/scale.py [--runs 10000] [--live 1000]

The runs and their children exist before the operator starts, as after an upgrade. The metrics are read every
30 s, as by Prometheus. The baseline of each delay is a plain client's, from its write of a run to that
write's arrival on a watch, under the same load.
"""

import argparse
import asyncio
import gc
import json
import math
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from itertools import starmap
from pathlib import Path

import aiohttp
from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from scale_fleet import (
    NAMESPACES,
    POD_NETWORK,
    PORT,
    Fleet,
    Member,
    Ranks,
    for_each,
    for_loading,
    patch,
    pod_status,
)

from cluster import harness, jobset
from grpo_api.base import Json
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import ApiError, KubeApi, connect

_CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/grporuns.grpo-operator.dev"
_STEP_SECONDS = (300, 60)
_SCRAPE_SECONDS, _QUIET_SECONDS, _CRD_SECONDS, _SETTLE_SECONDS, _PATIENCE_SECONDS = 30, 45, 10, 30, 300
_BETWEEN_CHANGES_SECONDS = 1.2


class Watch:
    """Follows every run, and notes when each step reaches a status."""

    def __init__(self) -> None:
        self.latest: dict[str, Json] = {}
        self.steps: dict[tuple[str, int], float] = {}
        self._changed = defaultdict[str, asyncio.Event](asyncio.Event)

    async def follow(self, api: KubeApi, version: str) -> None:
        while True:  # a busy server ends watches
            query, timeout = {"watch": "true", "resourceVersion": version}, aiohttp.ClientTimeout()
            async with api.open("GET", KINDS["GRPORun"].path(None), query=query, timeout=timeout) as response:
                async for line in response.content:
                    self._note(run := json.loads(line)["object"])
                    version = run["metadata"]["resourceVersion"]

    def _note(self, run: Json) -> None:
        self.latest[name := run["metadata"]["name"]] = run
        self.steps.setdefault((name, run["status"].get("progress", {}).get("step")), time.monotonic())
        self._changed[name].set()

    async def delay(
        self, member: Member, change: Awaitable[object], holds: Callable[[Json], object]
    ) -> float:
        began = time.monotonic()
        await change
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not holds(self.latest[member.name]):
                self._changed[member.name].clear()
                await self._changed[member.name].wait()
        return time.monotonic() - began


def show(what: str, seconds: list[float]) -> None:
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[-1]
    print(f"{what} ({len(seconds)}): median {statistics.median(seconds):.3f} s, p99 {p99:.3f} s", flush=True)


def operators(file: str) -> str:
    text: str = harness.kubectl(
        "-n", harness.SYSTEM, "exec", harness.leader(), "--", "cat", f"/proc/1/{file}"
    ).stdout
    return text


def cpu_seconds() -> float:
    return sum(map(int, operators("stat").split()[13:15])) / 100


async def writes(api: KubeApi) -> int:
    """To any kind that the operator writes, but for its Lease."""
    async with api.open("GET", "/metrics") as response:
        lines = (await response.text()).splitlines()
    plurals = "|".join(kind.plural for kind in KINDS.values())
    pattern = re.compile(
        rf'apiserver_request_total.*resource="({plurals})".*verb="(PUT|POST|PATCH|APPLY|DELETE)"'
    )
    return sum(int(line.split()[-1]) for line in lines if pattern.match(line))


async def version_once_cached(api: KubeApi) -> str:
    """After a change to the CRD, the server refuses watches until it has read every run again."""
    path = KINDS["GRPORun"].path(None)
    version: str = (await api.call("GET", path, query={"limit": "1"}))["metadata"]["resourceVersion"]
    while True:
        try:
            async with api.open("GET", path, query={"watch": "true", "resourceVersion": version}):
                return version
        except ApiError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            await asyncio.sleep(1)


async def scrape(seconds: list[float]) -> None:
    pods = ("-n", harness.SYSTEM, "get", "pods", "-ojsonpath={.items[0].status.podIP}")
    address = (await asyncio.to_thread(harness.kubectl, *pods)).stdout
    async with aiohttp.ClientSession() as http:
        while True:
            began = time.monotonic()
            async with http.get(f"http://{address}:8080/metrics") as response:
                await response.read()
            seconds.append(time.monotonic() - began)
            await asyncio.sleep(max(_SCRAPE_SECONDS - seconds[-1], 0))


async def edit_spec(api: KubeApi, watch: Watch, member: Member) -> float:
    edit = patch(api, member.path(), {"spec": {"activeDeadlineSeconds": 10**6}})
    return await watch.delay(member, edit, lambda run: run["status"]["observedGeneration"] > 1)


async def changes(api: KubeApi, watch: Watch, members: list[Member]) -> None:
    """They begin by the clock. If each waited for the last, few would meet a slow moment."""
    delays, crash = defaultdict[str, list[float]](list), {"terminated": {"exitCode": 1}}

    async def change(number: int, member: Member) -> None:
        await asyncio.sleep(number * _BETWEEN_CHANGES_SECONDS)
        label = patch(api, member.path(), {"metadata": {"labels": {"plain": "true"}}})
        delays["A plain write, until it is seen"].append(
            await watch.delay(member, label, lambda run: "labels" in run["metadata"])
        )
        delays["An edit of the spec, until the status has it"].append(await edit_spec(api, watch, member))
        failure = patch(api, member.path("Pod") + "/status", pod_status(member, crash))
        delays["A pod's crash, until the status has it"].append(
            await watch.delay(member, failure, lambda run: "lastInterruption" in run["status"])
        )

    await asyncio.gather(*starmap(change, enumerate(members)))
    for what, seconds in delays.items():
        show(what, seconds)


async def under_load(api: KubeApi, watch: Watch, ranks: Ranks, members: list[Member]) -> None:
    cpu, written = await asyncio.to_thread(cpu_seconds), await writes(api)
    began, polls = time.monotonic(), ranks.polls
    await changes(api, watch, members)
    seconds, polls = time.monotonic() - began, ranks.polls - polls
    cpu, written = await asyncio.to_thread(cpu_seconds) - cpu, await writes(api) - written
    crashed = {member.name for member in members}
    told = {key: at for key, at in ranks.told.items() if at > began and key[0] not in crashed}
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while not told.keys() <= watch.steps.keys():
            await asyncio.sleep(1)
    delays = [watch.steps[key] - at for key, at in told.items()]
    show("A step, from the poll's answer until the status has it", delays)
    rates = f"{polls / seconds:.0f} polls and {written / seconds:.0f} writes a second"
    print(f"{rates}, on {cpu / seconds:.2f} cores", flush=True)


async def measure(runs: int, live: int, changed: int) -> None:
    members, ranks, watch = list(map(Member, range(runs))), Ranks(_STEP_SECONDS[0]), Watch()
    live += changed * len(_STEP_SECONDS)  # those that are made to crash stop answering
    (app := web.Application()).router.add_get("/progress", ranks.answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, port=PORT, backlog=1024).start()  # in the cluster's own network namespace
    async with connect() as api, asyncio.TaskGroup() as group:
        fleet, began = Fleet(api), time.monotonic()
        crd = (await api.call("GET", _CRD))["spec"]
        await patch(api, _CRD, {"spec": for_loading(crd)})
        await asyncio.sleep(_CRD_SECONDS)
        await for_each(members, lambda member: fleet.add(member, is_live=member.number < live))
        await patch(api, _CRD, {"spec": crd})
        await asyncio.sleep(_CRD_SECONDS)
        print(f"Made {runs} runs and their children in {time.monotonic() - began:.0f} s", flush=True)
        version = await version_once_cached(api)
        following, began = group.create_task(watch.follow(api, version)), time.monotonic()
        harness.kubectl("-n", harness.SYSTEM, "scale", "deployment/grpo-operator", "--replicas=1")
        while (
            sum("progress" in watch.latest.get(m.name, {}).get("status", ()) for m in members[:live]) < live
        ):
            await asyncio.sleep(1)
        # After a slow first list the server has dropped what came since, and the operator lists again.
        await edit_spec(api, watch, members[live - 1])
        print(f"The operator has caught up after {time.monotonic() - began:.0f} s", flush=True)
        scrapes = list[float]()
        scraping = group.create_task(scrape(scrapes))
        for number, step_seconds in enumerate(_STEP_SECONDS):
            print(f"With a step of each live run every {step_seconds} s:", flush=True)
            ranks.pace(step_seconds)
            await asyncio.sleep(_SETTLE_SECONDS)
            await under_load(api, watch, ranks, members[number * changed :][:changed])

        ranks.pace(math.inf)
        await asyncio.sleep(_SETTLE_SECONDS)  # for the last steps, and the attempts after the crashes
        before, polls = await writes(api), ranks.polls
        await asyncio.sleep(_QUIET_SECONDS)
        print(f"With nothing changing: {await writes(api) - before} writes in {ranks.polls - polls} polls")
        print(f"A scrape: median {statistics.median(scrapes):.1f} s, at most {max(scrapes):.1f} s")
        peak = int(re.findall(r"VmHWM:\s+(\d+)", operators("status"))[0]) / 1024
        print(f"The operator's peak memory: {peak:.0f} MiB, with {harness.operator_restarts()} restarts")
        following.cancel()
        scraping.cancel()
    await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--live", type=int, default=1000)
    parser.add_argument("--changes", type=int, default=100, help="of each kind and at each pace")
    options = parser.parse_args()
    for namespace in (harness.SYSTEM, *NAMESPACES):
        harness.make_namespace(namespace)
    harness.kubectl("apply", "--server-side", "-f-", objects=[for_loading(jobset.crd())])
    harness.call("ip", "route", "replace", "local", POD_NETWORK, "dev", "lo")
    # A second replica would have a node of its own, and not take this one's cores.
    harness.install("replicas=1", "pollSeconds=5")
    harness.kubectl("-n", harness.SYSTEM, "scale", "deployment/grpo-operator", "--replicas=0")
    gc.set_threshold(50_000)  # a pause of this process would count as a delay of the operator
    asyncio.run(measure(options.runs, options.live, options.changes))


if __name__ == "__main__":
    main()
