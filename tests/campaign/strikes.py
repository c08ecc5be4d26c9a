"""How each kind of fault is made. A strike is a context, at whose end the fault is over."""

import asyncio
import signal
import threading
import time
from contextlib import contextmanager, suppress

from campaign.runs import LockStep, Pooled
from cluster.harness import SYSTEM, kubectl, leader, signal_container, signal_leader
from cluster.outages import API_PORT, operator_throttled, port_closed
from support.local import eventually

_PATIENCE_SECONDS = 600


def _is_ready(pod):
    containers = pod["status"].get("containerStatuses", [{}])
    return "deletionTimestamp" not in pod["metadata"] and all(each.get("ready") for each in containers)


class Strikes:
    def __init__(self, team, pacer, s3, hub):
        self._team, self._pacer, self._s3, self._hub = team, pacer, s3, hub
        self._traps, self._springing = [], threading.Lock()
        self.handover_seconds = None
        """Of the last leader that was struck: until another had done some work."""
        pacer.on_benchmark = lambda: self._spring("grpo_trainer.benchmarks")
        hub.hooks["/preupload/"] = lambda: asyncio.to_thread(self._spring, "grpo_trainer.publishing")

    @property
    def are_all_struck(self):
        return not (self._traps or self._hub.lose_replies)

    def _ready(self, component):
        pods = self._team.get("pods", f"-lapp.kubernetes.io/component={component}")
        return sorted(pod["metadata"]["name"] for pod in pods if _is_ready(pod))

    def aim(self, kind, victim):
        """Waits until the fault has something to hit, and returns its strike."""
        team, pod = self._team, None
        if kind.name.startswith(("server", "router")):
            component = "pool" if kind.part == "samplers" else "sandbox"
            ready = eventually(lambda: self._ready(component), _PATIENCE_SECONDS, pause=1)
            pod = ready[victim % len(ready)]
        elif kind.part == "learner":
            pod = team.trainer_pod(victim, LockStep.name)
        elif kind.part == "samplers":
            pod = team.trainer_pod(0, Pooled.name)
        elif kind.part == "operator":
            kubectl("-n", SYSTEM, "rollout", "status", "deployment/grpo-operator")
        delete = ("delete", "pod", pod, "--wait=false")
        return {
            "rank killed": self._ending(LockStep, team.signal_pod, pod, signal.SIGKILL),
            "rank frozen": self._ending(LockStep, team.signal_pod, pod, signal.SIGSTOP),
            "pod deleted": self._ending(LockStep, team.kubectl, *delete),
            "pod removed by force": self._ending(LockStep, team.kubectl, *delete, "--force"),
            "pool's learner killed": self._ending(Pooled, team.signal_pod, pod, signal.SIGKILL),
            "server killed": _once(signal_container, team.name, pod, "SIGKILL"),
            "server deleted": _once(team.kubectl, *delete),
            "server frozen": self._frozen(pod),
            "router killed": _once(team.kubectl, *delete, "--force"),
            "router deleted": _once(team.kubectl, *delete),
            "store refuses connections": port_closed(self._s3.port),
            "store frozen": self._s3.frozen(),
            "leader killed": self._deposing("SIGKILL"),
            "leader frozen": self._deposing("SIGSTOP"),
            "leader deleted": self._deposing(None),
            "API server throttles": operator_throttled(),
            "API server away": port_closed(API_PORT),
            "upload killed": _once(self._traps.append, "grpo_trainer.publishing"),
            "benchmark killed": _once(self._traps.append, "grpo_trainer.benchmarks"),
            "commit's reply lost": _once(self._lose_a_reply),
        }[kind.name]

    def _lose_a_reply(self):
        self._hub.lose_replies += 1

    def _spring(self, module):
        """Kills the Job that is calling, if a trap is set for it."""
        with self._springing, suppress(AssertionError):  # with the API server away, the trap stays set
            pods = (
                self._team.get("pods", "-lapp.kubernetes.io/component=job") if module in self._traps else ()
            )
            for pod in pods:
                if module in pod["spec"]["containers"][0]["command"] and pod["status"]["phase"] == "Running":
                    signal_container(self._team.name, pod["metadata"]["name"], "SIGKILL")
                    self._traps.remove(module)
                    return

    @contextmanager
    def _ending(self, subject, strike, *arguments):
        pace = self._pacer.paces[subject.name]
        attempt = pace.attempt
        strike(*arguments)
        yield
        assert pace.until(lambda: pace.attempt > attempt, _PATIENCE_SECONDS), "no attempt has followed"

    @contextmanager
    def _frozen(self, pod):
        signal_container(self._team.name, pod, "SIGSTOP")
        yield
        signal_container(self._team.name, pod, "SIGCONT")

    @contextmanager
    def _deposing(self, signal_name):
        """A deleted NetworkPolicy shows when an operator acts again."""
        old = leader()
        if signal_name:
            signal_leader(signal_name)
        else:
            kubectl("-n", SYSTEM, "delete", "pod", old, "--wait=false")
        began, policies = time.monotonic(), ("networkpolicies", "-lapp.kubernetes.io/component=network")
        if signal_name == "SIGKILL":  # as with its node. Started again in its pod, it would keep the Lease
            kubectl("-n", SYSTEM, "delete", "pod", old, "--force")
        self._team.kubectl("delete", *policies)
        yield
        eventually(lambda: leader() not in ("", old) and self._team.get(*policies), _PATIENCE_SECONDS, 0.4)
        self.handover_seconds = time.monotonic() - began
        if signal_name == "SIGSTOP":
            signal_container(SYSTEM, old, "SIGCONT")


@contextmanager
def _once(strike, *arguments):
    strike(*arguments)
    yield
