"""Injects faults into a two-pod run on the test cluster, beside a run that has none.

tests/cluster/bin/with-cluster.sh .venv/bin/python benchmarks/faults.py
"""

import argparse
import json
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from cluster import harness
from grpo_api.status import Status
from grpo_trainer.storage.disk import by_step
from support.local import eventually
from support.tiny_model import write_tiny_model

FAULTS = ("killed rank", "killed rank", "deleted pod", "lost pod")


def start(team: Any, name: str) -> None:
    spec = {
        "workers": {"nodes": 2},
        "training": {"maxSteps": 10**6, "learningRate": 1e-5},
        "rollout": {"maxCompletionTokens": 64},
        "checkpoints": {"every": 5, "keep": 1},
        "restarts": {"limit": 100, "backoffSeconds": 0},
    }
    team.apply(team.manifest(name, **spec))


def until_training(team: Any, name: str, attempt: int) -> Path:
    def is_training(status: dict[str, Any]) -> bool:
        is_loaded = status.get("progress", {}).get("activity", "loading") != "loading"
        return status.get("phase") == "Running" and status["attempt"]["number"] == attempt and is_loaded

    run_dir: Path = team.run_dir(team.until(lambda status: "startTime" in status, name))
    eventually(lambda: len(resumed_steps(run_dir)) >= attempt, 600)
    team.until(is_training, name)
    return run_dir


def resumed_steps(run_dir: Path) -> list[int]:
    file = run_dir / "attempts.jsonl"
    return (
        [json.loads(line)["resumedStep"] for line in file.read_text().splitlines()] if file.exists() else []
    )


def finish(team: Any, name: str) -> str:
    status = Status.model_validate(team.status(name))
    team.kubectl("delete", "grpo", name, "--cascade=foreground")
    assert status.goodput
    return f"{status.goodput.share:.0%} over {status.goodput.allocated_seconds:.0f} s"


def inject(team: Any, fault: str, pod: int, attempt: int) -> float:
    """Returns the seconds until the next attempt has all its pods."""
    name, began = team.trainer_pod(pod, "faulty"), time.monotonic()
    if fault == "killed rank":
        team.signal(pod, signal.SIGKILL, name="faulty")
        began = time.monotonic()  # most of an exec is spent before its command runs
    else:
        at_once = ["--force", "--grace-period=0"] if fault == "lost pod" else []
        team.kubectl("delete", "pod", name, "--wait=false", *at_once)
    eventually(
        lambda: len(team.get("pods", f"-lgrpo-operator.dev/attempt={attempt + 1}")) == 2, 600, pause=0.1
    )
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest-gap", type=float, default=20, help="seconds of training between faults")
    arguments = parser.parse_args()
    chance, folder = random.Random(arguments.seed), Path(tempfile.mkdtemp(prefix="grpo-faults-"))
    harness.make_namespace(harness.SYSTEM)
    harness.install()
    team = harness.Team(folder, write_tiny_model(folder / "model"))

    start(team, "faulty")
    saved, seconds = [], {fault: list[float]() for fault in FAULTS}
    for attempt in range(1, arguments.faults + 1):
        run_dir = until_training(team, "faulty", attempt)
        time.sleep(chance.uniform(0, arguments.longest_gap))
        fault, pod = chance.choice(FAULTS), chance.randrange(2)
        saved.append(max(by_step(run_dir / "checkpoints"), default=0))
        seconds[fault].append(inject(team, fault, pod, attempt))
        print(
            f"{attempt}: {fault} {pod}, checkpoint {saved[-1]}, pods after {seconds[fault][-1]:.1f} s",
            flush=True,
        )
    resumed = resumed_steps(until_training(team, "faulty", arguments.faults + 1))[1:]
    with_faults = finish(team, "faulty")

    team.add_volume()
    start(team, "calm")
    until_training(team, "calm", 1)
    time.sleep(60)
    print(f"Lost checkpoints: {sum(after < before for before, after in zip(saved, resumed, strict=True))}")
    for fault, times in seconds.items():
        if times:
            median, most = statistics.median(times), max(times)
            print(f"{fault} ({len(times)}): next pods after {median:.1f} s, at most {most:.1f} s")
    print(f"Goodput: {with_faults} with faults, {finish(team, 'calm')} without")
    harness.kubectl("delete", "namespace", team.name)


if __name__ == "__main__":
    main()
