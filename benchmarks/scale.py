"""The operator with 1,000 runs on the test cluster, beside a plain client that makes the same writes.

    tests/cluster/bin/with-cluster.sh .venv/bin/python benchmarks/scale.py

One node cannot run so many pods, so each run names a queue and waits there with all its other objects.
"""

import argparse
import asyncio
import json
import re
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from cluster import harness
from grpo_api.validation import parse_run
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import KubeApi, connect
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from support.runs import UID, manifest

AT_ONCE = 32
OURS, PLAIN = "scale-ours", "scale-plain"
SPEC = {
    "scheduling": {"queueName": "held"},
    "preflight": {"enabled": False},
    "storage": {"className": "later"},
}
LATER = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "later"},
    "provisioner": "kubernetes.io/no-provisioner",
    "volumeBindingMode": "WaitForFirstConsumer",
}
Json = dict[str, Any]


async def for_each(count: int, work: Callable[[str], Awaitable[Any]]) -> None:
    names = (f"run-{number:04d}" for number in range(count))

    async def worker() -> None:
        for name in names:
            await work(name)

    await asyncio.gather(*(worker() for _ in range(AT_ONCE)))


async def create(api: KubeApi, namespace: str, obj: Json) -> Json:
    return await api.call("POST", KINDS[obj["kind"]].path(namespace), body=obj)


@asynccontextmanager
async def watch(api: KubeApi, kind: str, **query: str) -> AsyncIterator[AsyncIterator[Json]]:
    path = KINDS[kind].path(OURS)
    version = (await api.call("GET", path, query={"limit": "1"}))["metadata"]["resourceVersion"]
    query |= {"watch": "true", "resourceVersion": version}
    async with api.open("GET", path, query=query, timeout=aiohttp.ClientTimeout(total=1800)) as response:
        yield (json.loads(line)["object"] async for line in response.content)


async def status_writes(api: KubeApi) -> int:
    async with api.open("GET", "/metrics") as response:
        lines = (await response.text()).splitlines()
    marks = ("apiserver_request_total{", 'resource="grporuns"', 'verb="PUT"')
    return sum(int(line.split()[-1]) for line in lines if all(mark in line for mark in marks))


async def all_at_once(api: KubeApi, count: int) -> float:
    """Until each run has the Event that says it is queued, which is the operator's last write."""
    async with watch(api, "Event", fieldSelector="reason=Queued") as events:
        began, queued = time.monotonic(), set[str]()
        applying = asyncio.create_task(
            for_each(count, lambda name: create(api, OURS, manifest(name, **SPEC)))
        )
        while len(queued) < count:
            queued.add((await anext(events))["involvedObject"]["name"])
        await applying
    return time.monotonic() - began


async def one_at_a_time(api: KubeApi, count: int) -> list[float]:
    seconds = []
    async with watch(api, "PersistentVolumeClaim") as claims:
        for number in range(count):
            began = time.monotonic()
            await create(api, OURS, manifest(name := f"late-{number:04d}", **SPEC))
            while not (await anext(claims))["metadata"]["name"].startswith(name):
                pass
            seconds.append(time.monotonic() - began)
            await asyncio.sleep(0.1)
    return seconds


async def plainly(api: KubeApi, count: int, writes: int) -> float:
    """Each run gets the children, the Events and as many status writes as the operator gave the first."""
    first = await api.call("GET", KINDS["GRPORun"].path(OURS, "run-0000"))
    about = {"fieldSelector": "involvedObject.name=run-0000,involvedObject.kind=GRPORun"}
    events = (await api.call("GET", KINDS["Event"].path(OURS), query=about))["items"]
    model = manifest(**SPEC) | {"metadata": {"name": "xxxx", "namespace": PLAIN, "uid": UID}}
    children = json.dumps(first_objects(parse_run(model, ""), "Job", Settings()))

    async def make(name: str) -> None:
        run = await create(api, PLAIN, manifest(name, **SPEC))
        for child in json.loads(children.replace("xxxx", name).replace(UID, run["metadata"]["uid"])):
            await create(api, PLAIN, child)
        for number in range(writes):
            status = first["status"] | {"restarts": number}
            run = await api.call(
                "PUT", KINDS["GRPORun"].path(PLAIN, name) + "/status", body=run | {"status": status}
            )
        for event in events:
            about = event["involvedObject"] | {"namespace": PLAIN, "name": name}
            await create(
                api,
                PLAIN,
                event | {"kind": "Event", "metadata": {"generateName": name}, "involvedObject": about},
            )

    began = time.monotonic()
    await for_each(count, make)
    return time.monotonic() - began


def peak_megabytes() -> float:
    status = harness.kubectl(
        "-n", harness.SYSTEM, "exec", harness.leader(), "--", "cat", "/proc/1/status"
    ).stdout
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


async def measure(count: int) -> None:
    async with connect() as api:
        before = await status_writes(api)
        ours = await all_at_once(api, count)
        await asyncio.sleep(15)
        settled = await status_writes(api)
        writes = round((settled - before) / count)
        print(
            f"{count} runs at once: {ours:.1f} s, with {(settled - before) / count:.2f} status writes each",
            flush=True,
        )
        await asyncio.sleep(25)
        print(f"Status writes in the next 25 s: {await status_writes(api) - settled}", flush=True)
        seconds = await one_at_a_time(api, 100)
        median, worst = (
            statistics.median(seconds),
            statistics.quantiles(seconds, n=100, method="inclusive")[-1],
        )
        print(f"From apply to the first child: median {median:.3f} s, p99 {worst:.3f} s")
        print(f"The operator's peak memory: {peak_megabytes():.0f} MB", flush=True)
        plain = await plainly(api, count, writes)
        print(f"A plain client: {plain:.1f} s. The operator takes {ours / plain:.2f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=1000)
    count = parser.parse_args().runs
    for namespace in (harness.SYSTEM, OURS, PLAIN):
        harness.make_namespace(namespace)
    harness.kubectl("apply", "-f-", objects=[LATER])
    # A second replica would have a node of its own, and not take this one's cores.
    harness.install(f"namespaces={{{OURS}}}", "replicas=1")
    harness.restart_operator()
    asyncio.run(measure(count))


if __name__ == "__main__":
    main()
