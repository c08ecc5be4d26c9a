"""How long a session in a pod takes to open, beside a plain pod of the same image, on the test cluster.

tests/cluster/bin/with-cluster.sh .venv/bin/python benchmarks/session_pods.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from cluster import harness
from cluster.routers import DEBIAN, ROUTERS, allow_root, gauge_of, router_with_pods
from grpo_trainer.sessions import open_blocking_session
from support.local import eventually

TIMES = 10


def plain_pod(team: harness.Team, name: str) -> float:
    """Until it runs."""
    container = {
        "name": "main",
        "image": DEBIAN,
        "command": ["sleep", "600"],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
    }
    spec = {"containers": [container], "tolerations": [harness.GPU_TAINT], "terminationGracePeriodSeconds": 1}
    began = time.monotonic()
    team.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    team.kubectl("wait", f"pod/{name}", "--for=condition=Ready")
    seconds = time.monotonic() - began
    team.kubectl("delete", "pod", name)
    return seconds


def sessions(team: harness.Team, warm: int) -> tuple[list[float], list[float]]:
    """The times to open, and those of a command."""
    router, opening, calls = router_with_pods(team, image=DEBIAN, warm=warm), [], []
    (pod,) = team.get(*ROUTERS)
    for _ in range(TIMES):
        eventually(lambda: gauge_of(pod, 'session_pods{stage="Ready"}') == warm)
        began = time.monotonic()
        with open_blocking_session(**router) as session:
            opening.append((opened := time.monotonic()) - began)
            session.run("echo 1")
            calls.append(time.monotonic() - opened)
    return opening, calls


def main() -> None:
    harness.make_namespace(harness.SYSTEM)
    harness.install()
    rows = {}
    for warm in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            team = harness.Team(Path(folder), Path(folder))
            allow_root(team)
            if not warm:
                rows["A plain pod, until it runs"] = [plain_pod(team, f"plain-{n}") for n in range(TIMES)]
            rows[f"Opening, with {warm} warm"], rows["`echo 1`"] = sessions(team, warm)
            harness.kubectl("delete", "namespace", team.name)
    print("| In seconds | Median | Longest |\n| --- | --- | --- |")
    for name, times in rows.items():
        print(f"| {name} | {statistics.median(times):.3f} | {max(times):.3f} |")


if __name__ == "__main__":
    main()
