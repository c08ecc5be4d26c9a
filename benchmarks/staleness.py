"""Whether a run learns as fast from stale completions as in lockstep.

    python benchmarks/staleness.py [--seeds 3] [--steps 24] [--staleness 4]

Both sides train the quickstart through a pool of one real vLLM, at a fifteenth of its learning rate. The
stale side goes on for 1.25 times the steps. A run is seldom as stale as it may be, so a reward of 0 holds
each group back until the learner needs it. Groups then start as far ahead as the bound allows.
"""

import argparse
import math
from statistics import fmean

from quickstart_runs import Finished, Json, quickstart_with_pool, run

HOLD = """
import os, pathlib, time

graded = 0

def hold(completions, **_):
    global graded
    metrics = pathlib.Path(os.environ["GRPO_RUN_DIR"], "metrics.jsonl")
    for _ in range(600):  # not for ever, as the learner may be waiting for a late group behind these
        if metrics.read_text().count("\\n") >= graded // 16:
            break
        time.sleep(0.1)
    time.sleep(0.5)
    graded += len(completions)
    return [0.0] * len(completions)
"""


def train(seed: int, steps: int, staleness: int) -> Finished:
    manifest = quickstart_with_pool()
    spec = manifest["spec"]
    spec["training"] |= {"seed": seed, "learningRate": 2e-5, "maxSteps": steps}
    spec["checkpoints"] = {"every": steps}
    spec["benchmarks"][0]["samples"] = 2
    if not staleness:
        return run([manifest])
    spec["training"]["maxSteps"] = math.floor(1.25 * steps)
    spec["rollout"] |= {"overlap": True, "maxStaleness": staleness}
    hold = {"name": "custom", "function": "hold:hold", "configMap": "hold", "input": "Messages"}
    spec["rewards"].append(hold | {"timeoutSeconds": 600})
    code: Json = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "hold"}}
    return run([code | {"data": {"hold.py": HOLD}}, manifest])


def scores_of(finished: Finished) -> dict[int, float]:
    return {each["step"]: each["benchmarks"][0]["score"] for each in finished.status["checkpoints"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=24, help="of the run in lockstep")
    parser.add_argument("--staleness", type=int, default=4)
    flags, table = parser.parse_args(), []
    last = math.floor(1.25 * flags.steps)
    for seed in range(flags.seeds):
        fresh, stale = (train(seed, flags.steps, staleness) for staleness in (0, flags.staleness))
        if seed == 0:
            print(f"The starting model scores {scores_of(fresh)[0]:.3f}.\n")
            print(
                f"| Seed | Lockstep, {flags.steps} steps | Stale, {flags.steps} | Stale, {last} | Mean age |"
            )
            print("| --- | --- | --- | --- | --- |")
        age = fmean(row["sampling/mean_staleness"] for row in stale.rows)
        table.append(
            [scores_of(fresh)[flags.steps], *map(scores_of(stale).__getitem__, (flags.steps, last)), age]
        )
        print(f"| {seed} |", *(f"{value:.3f} |" for value in table[-1]), flush=True)
    print("| Mean |", *(f"{fmean(column):.3f} |" for column in zip(*table, strict=True)))


if __name__ == "__main__":
    main()
