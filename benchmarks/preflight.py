"""Time and peak memory of `grpo preflight` as the data grows, beside a plain script.

    python benchmarks/preflight.py [--rows 100000 1000000]

The plain script loads the rows with `json`, and measures the prompts with `apply_chat_template`, 1,000 at a
time. It checks nothing else. Each figure is of one whole process, imports and children included. The rows
are short sums, no two alike, under the tokenizer and chat template of SmolLM2-135M-Instruct.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = """
import json, sys
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
rows, lengths = [json.loads(line) for line in open(sys.argv[2])], []
for start in range(0, len(rows), 1000):
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows[start : start + 1000]]
    lengths += map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
print(f"longest {max(lengths)}")
"""


def write_inputs(folder: Path, rows: int) -> tuple[Path, Path]:
    data, manifest, numbers = folder / "rows.jsonl", folder / "run.yaml", random.Random(0)
    with data.open("w") as file:
        for first in range(rows):
            second = numbers.randrange(10**6)
            print(
                json.dumps({"prompt": f"What is {first} + {second}?", "solution": first + second}), file=file
            )
    spec = {"model": {"name": MODEL}, "dataset": {"path": data.name}, "rewards": [{"name": "accuracy"}]}
    run = {"apiVersion": "grpo-operator.dev/v1alpha1", "kind": "GRPORun", "metadata": {"name": "sums"}}
    manifest.write_text(json.dumps(run | {"spec": spec}))
    return data, manifest


def measure(label: str, rows: int, *arguments: str | Path) -> str:
    """Prints a row of the table, and returns what the process printed."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        printed = output.read()
    if process.returncode:
        sys.exit(f"{label} failed:\n{printed}")
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - started
    print(f"| {rows:,} | {label} | {cpu:.1f} | {wall:.1f} | {usage.ru_maxrss / 1024:.0f} |", flush=True)
    return printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    print("| Rows | Program | CPU s | Wall s | Peak RSS, MiB |\n| --- | --- | --- | --- | --- |", flush=True)
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            data, manifest = write_inputs(Path(folder), rows)
            ours = measure("`grpo preflight`", rows, "-m", "grpo_cli", "preflight", manifest)
            plain = measure("plain script", rows, "-c", PLAIN, MODEL, data)
        if f"{plain.strip()}." not in ours or f"{rows:,} of {rows:,}" not in ours:
            sys.exit(f"The two disagree:\n{ours}{plain}")


if __name__ == "__main__":
    main()
