"""Stock TRL and our trainer in turn, on the same model, data, seed and threads.

    python benchmarks/speed.py [WORKLOAD...] [--rounds 3] [--threads 1] [--baseline CHECKOUT]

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


def measure(workload: str, side: str, seed: int, threads: int, checkout: Path | None = None) -> Measured:
    python = checkout / ".venv/bin/python" if checkout else sys.executable
    script = (checkout / "benchmarks" if checkout else HERE) / "speed_sides.py"
    with tempfile.TemporaryDirectory(prefix="grpo-speed-") as folder:
        command = [python, script, workload, side, str(seed), folder]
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


def steps_to(target: float, measured: Measured, steps_per_score: int) -> float:
    """Where the line between the last two scores crosses the target."""
    *earlier, last = measured.scores
    if last < target:
        return float("inf")
    overshoot = (last - target) / (last - earlier[-1]) if earlier else 0
    return len(measured.steps) - overshoot * steps_per_score


def report(name: str, baseline: str, stock: list[Measured], ours: list[Measured]) -> None:
    rows = {
        "Generating, s a step": lambda m: later_mean(m.generating),
        "Grading, s a step": lambda m: later_mean(m.grading),
        "Updating, s a step": lambda m: later_mean(m.updating),
        "Whole step, s": lambda m: later_mean(m.steps),
        "Peak memory, MiB": lambda m: m.peak_mib,
        "Of that, above the loaded model": lambda m: m.peak_mib - m.loaded_mib,
    }
    if (target := WORKLOADS[name].target_score) is not None:
        every = WORKLOADS[name].steps_per_score
        print(f"\nHeld-out score after every {every} steps:")
        for side, results in (("stock", stock), ("ours", ours)):
            print(*(f"- {side}: {' '.join(f'{s:.2f}' for s in each.scores)}" for each in results), sep="\n")
        rows[f"Steps to a score of {target}"] = lambda m: steps_to(target, m, every)
        rows["Time to that score, s"] = lambda m: steps_to(target, m, every) * statistics.mean(m.steps)
    print(f"\n| {name} | {baseline} | Ours | Ratio (range) |\n| --- | --- | --- | --- |")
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
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="CHECKOUT",
        help="an installed checkout of ours, in place of TRL",
    )
    flags = parser.parse_args()
    if unknown := {*flags.workloads} - {*WORKLOADS}:
        parser.error(f"there is no workload {', '.join(unknown)}")
    for name in flags.workloads or WORKLOADS:
        first, second, side = [], [], "ours" if flags.baseline else "stock"
        for seed in range(flags.rounds):
            first.append(measure(name, side, seed, flags.threads, flags.baseline))
            second.append(measure(name, "ours", seed, flags.threads))
        report(name, "Baseline" if flags.baseline else "Stock TRL", first, second)


if __name__ == "__main__":
    main()
