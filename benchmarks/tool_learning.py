"""Whether RL teaches the model of examples/tools.yaml to use its tool, beside the same run with no tool.

    python benchmarks/tool_learning.py [--seeds 3]

The SFTRun is trained once, and all the others start from its export.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from statistics import fmean

import yaml
from quickstart_runs import EXAMPLES, Json, run


def without_tools(manifest: Json) -> Json:
    """It still plays episodes, so that its batches, its loss and its benchmark are the same."""
    spec = {
        key: value for key, value in manifest["spec"].items() if key not in ("tools", "toolUse", "sandbox")
    }
    return manifest | {"spec": spec | {"workflow": {"name": "single_turn"}}}


def scores_of(manifest: Json, seed: int) -> list[float]:
    """Before training, and after it."""
    seeded = copy.deepcopy(manifest)
    seeded["spec"]["training"]["seed"] = seed
    return [each["benchmarks"][0]["score"] for each in run([seeded]).status["checkpoints"]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    flags, table = parser.parse_args(), []
    imitating, manifest = yaml.safe_load_all((EXAMPLES / "tools.yaml").read_text())
    for data in (imitating["spec"]["dataset"], manifest["spec"]["dataset"], *manifest["spec"]["benchmarks"]):
        data["path"] = str(EXAMPLES / data["path"])
    with tempfile.TemporaryDirectory(prefix="grpo-tools-") as folder:
        run([imitating], Path(folder))
        manifest["spec"]["model"] = {"name": str(max(Path(folder).glob("run/exports/step-*")))}
        print("| Seed | With the tool, before | After | With no tool, before | After |")
        print("| --- | --- | --- | --- | --- |")
        for seed in range(1, flags.seeds + 1):
            table.append([*scores_of(manifest, seed), *scores_of(without_tools(manifest), seed)])
            print(f"| {seed} |", *(f"{value:.3f} |" for value in table[-1]), flush=True)
    print("| Mean |", *(f"{fmean(column):.3f} |" for column in zip(*table, strict=True)))


if __name__ == "__main__":
    main()
