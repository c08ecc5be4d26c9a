"""The sandbox routers of a run."""

import base64
import re
import urllib.request

from cluster.harness import GPU_TAINT, kubectl
from support.local import condition

ROUTERS = ("pods", "-l", "app.kubernetes.io/component=sandbox")
SESSION_PODS = ("pods", "-l", "app.kubernetes.io/component=session")
DEBIAN, BUSYBOX = "localhost/python:dev", "localhost/busybox:dev"


def gauge_of(pod, name):
    with urllib.request.urlopen(f"http://{pod['status']['podIP']}:8000/metrics", timeout=10) as response:
        return float(re.search(rf"^grpo_sandbox_{re.escape(name)} (\S+)", response.read().decode(), re.M)[1])


def sandbox_with_pods(**pods):
    small = {"resources": {"requests": {"cpu": "10m", "memory": "512Mi"}}, "tolerations": [GPU_TAINT]}
    return {"replicas": 1, "workers": 1, "resources": small["resources"], "pods": small | pods}


def allow_root(team):
    kubectl("label", "namespace", team.name, "pod-security.kubernetes.io/enforce=baseline", "--overwrite")


def router_with_pods(team, **pods):
    """The address and token of the router of a run that waits in a queue, and so never trains."""
    held = {"scheduling": {"queueName": "held"}, "preflight": {"enabled": False}}
    team.apply(team.manifest(sandbox=sandbox_with_pods(**pods), **held))
    team.until(lambda status: condition(status, "SandboxReady").get("status") == "True", seconds=120)
    (router,), (service,) = team.get(*ROUTERS), team.get("services", *ROUTERS[1:])
    token = team.get("secret", service["metadata"]["name"])["data"]["GRPO_SANDBOX_TOKEN"]
    return {"url": f"http://{router['status']['podIP']}:8000", "token": base64.b64decode(token).decode()}
