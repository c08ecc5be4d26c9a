"""Stands in for Kubernetes at a real router: each pod that it orders is a process namespace."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests

from grpo_api.contract import Env
from grpo_api.session_pods import KIT_COMMAND, KIT_PATH, ORDERS_PATH, PodOrders
from grpo_operator.local.machine import Ports
from support.router import running_router

OPERATOR_TOKEN = "uid-of-the-router"
MEMORY_MIB = 128
# As a user other than root it keeps no capability.
_CONTAINER = ["unshare", "--map-user=1000", "--pid", "--fork", "--mount-proc", "--kill-child"]


def write_kit(folder):
    if sys.platform != "linux" or subprocess.run([*_CONTAINER, "true"], check=False).returncode:
        pytest.skip("these tests need Linux with user namespaces")
    subprocess.run([sys.executable, "-m", "grpo_sandbox.pod.kit", folder], check=True)
    return folder


class Node:
    def __init__(self, router, port, kit, folder):
        self.router, self.port, self._kit, self._folder = router, port, kit, folder
        self.pods, self.started = {}, []
        self.states = {}
        """By image: what is reported in place of starting a pod."""
        self.variables = {}
        """By image: its own."""
        self.ending = "Lost"
        """What is reported of a pod that has ended."""

    def _start(self, order):
        (folder := self._folder / order.id).mkdir()
        command = [part.replace(KIT_PATH, str(self._kit)) for part in KIT_COMMAND]
        arguments = ["127.0.0.1", str(self.port), order.ticket, str(2 * MEMORY_MIB << 20)]
        variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "IMAGE": order.image}
        variables |= self.variables.get(order.image, {})
        self.pods[order.id] = subprocess.Popen(
            [*_CONTAINER, *command, *arguments], cwd=folder, env=variables | {"HOME": str(folder)}
        )
        self.started.append(order)

    def _delete(self, order):
        process = self.pods.pop(order)
        process.kill()
        process.wait()

    def serve(self, stop):
        unmade = {}
        while not stop.wait(0.02):
            pods = {id: {"state": "Live" if p.poll() is None else self.ending} for id, p in self.pods.items()}
            reply = requests.post(
                self.router.url + ORDERS_PATH,
                json={"pods": unmade | pods},
                headers={"Authorization": f"Bearer {OPERATOR_TOKEN}"},
                timeout=30,
            )
            orders = PodOrders.model_validate_json(reply.content).orders
            unmade = {order.id: self.states[order.image] for order in orders if order.image in self.states}
            for order in orders:
                if order.ticket and order.id not in (*self.pods, *unmade):
                    self._start(order)
            for order in self.pods.keys() - {each.id for each in orders}:
                self._delete(order)
        for order in list(self.pods):
            self._delete(order)


@contextlib.contextmanager
def running_node(kit, folder, *flags):
    port, stop = Ports().take(), threading.Event()
    options = ("--workers", "1", "--pod-port", str(port), *flags)
    with running_router(*options, **{Env.ORDERS_TOKEN: OPERATOR_TOKEN}) as router:
        node = Node(router, port, kit, folder)
        (thread := threading.Thread(target=node.serve, args=[stop])).start()
        try:
            yield node
        finally:
            stop.set()
            thread.join()
