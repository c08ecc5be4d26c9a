"""The sandbox routers of a run."""

import re
import urllib.request

ROUTERS = ("pods", "-l", "app.kubernetes.io/component=sandbox")


def gauge_of(pod, name):
    with urllib.request.urlopen(f"http://{pod['status']['podIP']}:8000/metrics", timeout=10) as response:
        return float(re.search(rf"^grpo_sandbox_{name} (\S+)", response.read().decode(), re.M)[1])
