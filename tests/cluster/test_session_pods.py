"""Sessions in real pods, from a Debian image and from one that has only BusyBox."""

import asyncio
import re
import socket
import uuid

import psutil
import pytest

from cluster import harness
from cluster.routers import BUSYBOX, DEBIAN, ROUTERS, SESSION_PODS, allow_root, router_with_pods
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.sessions import BadImage, open_blocking_session, open_session
from support.local import eventually

pytestmark = pytest.mark.cluster


@pytest.fixture
def listener():
    """On the node. This cluster enforces no NetworkPolicy, so any pod can reach it."""
    with socket.create_server((harness.NODE_IP, 0)) as server:
        server.setblocking(False)
        yield server


def leave_process(session):
    """Returns a function that says whether it still runs, as the node sees it."""
    mark = str(uuid.uuid4().int % 10**8 + 10**8)
    session.run(f"setsid sleep {mark} >/dev/null 2>&1 &")

    def runs():
        return any(each.info["cmdline"] == ["sleep", mark] for each in psutil.process_iter(["cmdline"]))

    eventually(runs)
    return runs


def test_pods_of_two_images_are_apart_off_the_network_and_end_with_their_sessions(team, listener):
    allow_root(team)
    router, port = router_with_pods(team, image=DEBIAN, root=True, warm=0), listener.getsockname()[1]
    with open_blocking_session(**router) as debian, open_blocking_session(image=BUSYBOX, **router) as busybox:
        assert debian.python("import os; os.path.exists('/etc/debian_version')").output == "True\n"
        assert busybox.run("pwd; id -u; env | grep -c GRPO_").output == "/app\n0\n0\n"
        assert "no Python" in busybox.python("1").output

        debian.write("/tmp/private", "1")
        assert busybox.run("find / /proc/*/root/tmp -xdev -name private 2>/dev/null").output == ""
        for command in ("ls /var/run/secrets/kubernetes.io", "touch /.grpo/a", "cat /proc/1/environ"):
            assert busybox.run(command).exit_code, command

        reach = f"import socket; socket.create_connection(('{harness.NODE_IP}', {port}), 2)"
        assert debian.python(reach).exit_code == 1
        assert busybox.run(f"nc -w 2 {harness.NODE_IP} {port}").exit_code == 1
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert busybox.run("httpd -p 8080 && echo hi >a && wget -qO- 127.0.0.1:8080/a").output == "hi\n"

        assert (
            "may use 256 MiB"
            in debian.python("x = [bytearray(b'x' * 2**20) for _ in range(300)]\nwhile 1: 0").output
        )
        left = [leave_process(debian), leave_process(busybox)]
    eventually(lambda: not (any(runs() for runs in left) or team.get(*SESSION_PODS)))


@pytest.mark.acceptance
def test_restricted_pod_has_the_network_if_asked_and_says_why_an_image_is_of_no_use(team, listener):
    router = router_with_pods(team, network="Any", warm=0, imagePullPolicy="Never")
    with open_blocking_session(image=DEBIAN, **router) as session:
        assert session.run("id -u; touch a").output == "65532\n"
        assert session.run(f"echo hi >/dev/tcp/{harness.NODE_IP}/{listener.getsockname()[1]}").exit_code == 0
        listener.accept()[0].close()
    for image, words in (
        (BUSYBOX, r"cannot write in its /app.*sandbox\.pods\.root"),
        ("localhost/pause:dev", "no /bin/sh"),
        ("localhost/none:dev", "check its name"),
    ):
        with pytest.raises(BadImage, match=words), open_blocking_session(image=image, **router):
            pass


@pytest.mark.acceptance
def test_root_in_a_restricted_namespace_is_refused_with_the_fix(team):
    router = router_with_pods(team, image=DEBIAN, root=True)
    with pytest.raises(RewardError, match="use a `baseline` namespace"), open_blocking_session(**router):
        pass


@pytest.mark.acceptance
def test_bound_holds_through_a_restart_of_the_operator_and_warm_pods_return(team):
    router, counts = router_with_pods(team, image=DEBIAN, max=3, warm=2), []

    async def play():
        async with open_session(**router) as session:
            return (await session.run("sleep 1; cat /etc/hostname")).output

    async def main():
        names = asyncio.gather(*(play() for _ in range(9)))
        restart = asyncio.ensure_future(asyncio.to_thread(harness.restart_operator))
        while not names.done():
            counts.append(len(await asyncio.to_thread(team.get, *SESSION_PODS)))
        await restart
        return await names

    assert (len(set(asyncio.run(main()))), max(counts)) == (9, 3)
    eventually(lambda: [pod["status"]["phase"] for pod in team.get(*SESSION_PODS)] == ["Running"] * 2, 90)


@pytest.mark.acceptance
def test_only_what_its_commands_do_to_a_pod_is_no_outage(team):
    resources = {"requests": {"cpu": "10m", "memory": "512Mi"}, "limits": {"ephemeral-storage": "100Mi"}}
    router = router_with_pods(team, image=DEBIAN, warm=1, resources=resources)
    for command, words in (
        # Files in memory belong to no process, so the kernel has only the first one left to end.
        (
            "python3 -c 'import os; f = os.memfd_create(\"\")\nwhile 1: os.write(f, bytes(2**20))'",
            "signal 9|memory",
        ),
        ("head -c 200M /dev/zero >a; sleep 600", "filled its disk"),
    ):
        with open_blocking_session(**router) as session:
            assert re.search(words, session.run(command, 600).output)
    with open_blocking_session(**router) as session:
        team.kubectl("delete", "pod", session.run("cat /etc/hostname").output.strip(), "--wait=false")
        with pytest.raises(SandboxUnavailable):
            session.run("sleep 60", 100)
    with open_blocking_session(**router) as session:
        runs, before = leave_process(session), {pod["metadata"]["name"] for pod in team.get(*SESSION_PODS)}
        harness.signal_container(team.name, team.get(*ROUTERS)[0]["metadata"]["name"], "SIGKILL")
        with pytest.raises(SandboxUnavailable):
            session.run("sleep 60", 100)
    eventually(lambda: not (runs() or before & {pod["metadata"]["name"] for pod in team.get(*SESSION_PODS)}))
