"""The quickstart with a vLLM sidecar and `rollout.overlap`, each process on one thread.

PATH=$PATH:$PWD/.venv-vllm/bin python benchmarks/overlap.py [--steps 10]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

MANIFEST = Path(__file__).parents[1] / "examples/quickstart.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=10)
    changes = {
        "rollout.engine": "Sidecar",
        "rollout.overlap": "true",
        "dataset.maxPromptTokens": 64,
        "preflight.enabled": "false",
        "training.maxSteps": parser.parse_args().steps,
    }
    with tempfile.TemporaryDirectory(prefix="grpo-overlap-") as folder:
        command = [sys.executable, "-m", "grpo_cli", "run", MANIFEST, "--dir", folder]
        options = [f"--set={field}={value}" for field, value in changes.items()]
        subprocess.run([*command, *options], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    # vLLM loads the weights and generates during the update before a batch, whose step waits for the rest.
    steps = [
        {
            "Generating": row["sampling/overlapped_seconds"],
            "Updating": last["time/updating"],
            "Syncing": row["time/syncing"],
            "Whole step": last["time/updating"]
            + sum(row[f"time/{part}"] for part in ("generating", "grading", "syncing")),
        }
        for last, row in pairwise(rows[:-1])
    ]
    equal = sum(row["frac_reward_zero_std"] for row in rows) / len(rows)
    print(f"Groups with equal rewards: {equal:.0%}")
    means = {name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}
    longer = sum(max(step["Generating"], step["Updating"]) for step in steps) / len(steps)
    print(*(f"{name}: {seconds:.2f} s" for name, seconds in means.items()), sep="\n")
    print(f"A step takes {means['Whole step'] / longer - 1:.0%} more than the longer part, {longer:.2f} s.")


if __name__ == "__main__":
    main()
