"""Stock TRL and our trainer in turn, on the same model, data, seed and threads.

    python benchmarks/speed.py [WORKLOAD...] [--rounds 3] [--threads 1]

Each side of each round is a process of its own. A step's time runs from the start of its generation to the
end of its optimiser step. Means leave out the first step, which allocates the optimiser's state.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from speed_workloads import WORKLOADS, Measured

HERE = Path(__file__).parent


def measure(workload: str, side: str, seed: int, threads: int) -> Measured:
    with tempfile.TemporaryDirectory(prefix="grpo-speed-") as folder:
        command = [sys.executable, HERE / "speed_sides.py", workload, side, str(seed), folder]
        env = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return Measured(**json.loads(Path(folder, "measured.json").read_text()))


def ratio(stock: list[float], ours: list[float]) -> str:
    ratios = [first / second for first, second in zip(stock, ours, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def later_mean(values: list[float]) -> float:
    return statistics.mean(values[1:] or values)


def report(name: str, stock: list[Measured], ours: list[Measured]) -> None:
    rows = {
        "Generating, s a step": lambda m: later_mean(m.generating),
        "Grading, s a step": lambda m: later_mean(m.grading),
        "Updating, s a step": lambda m: later_mean(m.updating),
        "Whole step, s": lambda m: later_mean(m.steps),
        "Peak memory, MiB": lambda m: m.peak_mib,
        "Of that, above the loaded model": lambda m: m.peak_mib - m.loaded_mib,
    }
    if (target := WORKLOADS[name].target_score) is not None:
        print("\nHeld-out score after each step:")
        for side, results in (("stock", stock), ("ours", ours)):
            print(*(f"- {side}: {' '.join(f'{s:.2f}' for s in each.scores)}" for each in results), sep="\n")
        rows[f"Time to a score of {target}, s"] = lambda m: (
            sum(m.steps) if m.scores[-1] >= target else float("inf")
        )
    print(f"\n| {name} | Stock TRL | Ours | Ratio (range) |\n| --- | --- | --- | --- |")
    for label, figure in rows.items():
        first, second = list(map(figure, stock)), list(map(figure, ours))
        medians = " | ".join(f"{statistics.median(side):.2f}" for side in (first, second))
        print(f"| {label} | {medians} | {ratio(first, second)} |")
    shares = (
        statistics.mean(share for each in side for share in each.equal_groups) for side in (stock, ours)
    )
    print("| Groups with equal rewards | {:.0%} | {:.0%} | |".format(*shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3, help="each has a seed of its own, from 0")
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    if unknown := {*flags.workloads} - {*WORKLOADS}:
        parser.error(f"there is no workload {', '.join(unknown)}")
    for name in flags.workloads or WORKLOADS:
        pairs = [
            [measure(name, side, seed, flags.threads) for side in ("stock", "ours")]
            for seed in range(flags.rounds)
        ]
        report(name, [stock for stock, _ in pairs], [ours for _, ours in pairs])


if __name__ == "__main__":
    main()
