import asyncio

import pytest

from cluster.harness import NODE_IP
from grpo_operator import naming
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import connect
from support.runs import manifest

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

SLOW = 48  # more than the passes that the operator makes at once


async def with_a_pod(api, namespace, name, port):
    """The operator leaves the pods of a malformed run alone, and no scheduler takes this one."""
    held = manifest(name, rewards=[{"name": "format", "pattern": "("}])
    run = await api.call("POST", KINDS["GRPORun"].path(namespace), body=held)
    labels = {naming.UID_LABEL: run["metadata"]["uid"], naming.COMPONENT_LABEL: "trainer"}
    container = {"name": "pytorch", "image": "none", "ports": [{"name": "progress", "containerPort": port}]}
    pod = {
        "metadata": {"name": name, "labels": labels},
        "spec": {"schedulerName": "none", "containers": [container]},
    }
    await api.call("POST", KINDS["Pod"].path(namespace), body=pod)
    running = {
        "name": "pytorch",
        "state": {"running": {}},
        "image": "none",
        "imageID": "",
        "ready": True,
        "restartCount": 0,
    }
    status = {"podIP": NODE_IP, "podIPs": [{"ip": NODE_IP}], "containerStatuses": [running]}
    await patch(api, KINDS["Pod"].path(namespace, name) + "/status", {"status": status})


async def patch(api, path, body):
    await api.call("PATCH", path, body=body, content_type="application/merge-patch+json")


def test_pods_that_never_answer_are_all_waited_for_at_once(team):
    team.kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce-")
    team.kubectl("delete", "resourcequotas", "--all")
    waiting, names, most = set(), [f"slow-{number}" for number in range(SLOW)], 0

    async def never_answer(reader, writer):
        nonlocal most
        waiting.add(writer)
        most = max(most, len(waiting))
        await reader.read()
        waiting.discard(writer)
        writer.close()

    async def main():
        async with await asyncio.start_server(never_answer, NODE_IP) as server, connect() as api:
            for name in names:
                await with_a_pod(api, team.name, name, server.sockets[0].getsockname()[1])
            for turn in range(60):
                for name in names if most < SLOW else ():
                    await patch(
                        api,
                        KINDS["GRPORun"].path(team.name, name),
                        {"metadata": {"labels": {"turn": str(turn)}}},
                    )

    asyncio.run(main())
    assert most >= SLOW
