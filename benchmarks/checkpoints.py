"""The seconds for which a checkpoint holds training up, beside those of an earlier commit.

    python benchmarks/checkpoints.py [--baseline fdf5ea7] [--ranks 1] [--sharding DDP] [--rounds 2]

An SFTRun of a random model with SmolLM2-135M's shape saves after each step, with an export every other time.
A save's time is the run's own `time/saving`, which has the next step's wait for the copy, plus the check that
the weights are finite. Each save starts once the one before it has appeared, as with any usual interval.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).parents[1]
SAVES = 4
SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


def write_model(folder: Path) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    from support.tiny_model import write_tiny_model

    write_tiny_model(folder)  # for its tokenizer
    LlamaForCausalLM(LlamaConfig.from_dict(SHAPE | {"eos_token_id": 1})).save_pretrained(folder)


def one_rank(folder: Path, document: Any) -> None:
    """Imports the trainer of whichever commit is first on the path."""
    from grpo_trainer.runtime import attempt, saving
    from grpo_trainer.train import train
    from support.in_process import run_here
    from support.local import metrics_of

    checks, is_finite = [], attempt._has_finite_weights

    def timed_check(model: Any) -> bool:
        started = time.monotonic()
        found = is_finite(model)
        checks.append(time.monotonic() - started)
        return found

    def due(saver: saving.Saver, step: int, *_: Any, **__: Any) -> saving.Due:
        if saver._committing:
            saver._committing.result()
        saver._ranks.wait()
        kind = saving.Due.CHECKPOINT_AND_EXPORT if step % 2 else saving.Due.CHECKPOINT
        return kind if step <= SAVES else saving.Due.NOTHING

    attempt._has_finite_weights, saving.Saver.due = timed_check, due  # type: ignore[assignment]
    run_here(train, folder, document, 1)
    if os.environ["RANK"] == "0":
        rows = metrics_of(folder)[1:]
        held = [check + row["time/saving"] for check, row in zip(checks, rows, strict=True)]
        found = {
            "with an export": held[::2],
            "without": held[1::2],
            "step": [row["step_time"] for row in rows],
        }
        (folder.parent / "found.json").write_text(json.dumps(found))


def measure(source: Path, document: Any, ranks: int) -> Any:
    path = os.pathsep.join(str(source / name) for name in ("crds", "trainer", "sandbox", "operator", "tests"))
    env = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launcher, f"--nproc-per-node={ranks}", __file__, f"{folder}/run", json.dumps(document)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        print(source, found := Path(folder, "found.json").read_text(), file=sys.stderr, flush=True)
        return json.loads(found)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--baseline", default="fdf5ea7", help="A commit at which rank 0 wrote each save at once."
    )
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--sharding", default="DDP", help="The baseline has DDP in the place of FSDP2.")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / "tests"))
    from support.runs import sft_manifest

    with tempfile.TemporaryDirectory() as work:
        write_model(model := Path(work, "model"))
        archive = subprocess.run(
            ["git", "archive", options.baseline], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", work], input=archive.stdout, check=True)
        sides = {options.baseline: (Path(work), options.sharding.replace("FSDP2", "DDP"))}
        sides["this commit"] = ROOT, options.sharding
        seconds: dict[str, dict[str, list[float]]] = {side: {} for side in sides}
        for _ in range(options.rounds):
            for side, (source, sharding) in sides.items():
                training = {
                    "sharding": sharding,
                    "maxSteps": SAVES + 1,
                    "perDeviceBatchSize": 2,
                    "learningRate": 1e-5,
                }
                spec = {"training": training, "workers": {"nodes": options.ranks}, "checkpoints": {"keep": 1}}
                for name, values in measure(source, sft_manifest(model, **spec), options.ranks).items():
                    seconds[side].setdefault(name, []).extend(values)
    for side, found in seconds.items():
        for name, values in found.items():
            print(
                f"{side}, {name}: median {median(values):.3f} s, from {min(values):.3f} to {max(values):.3f}"
            )


if __name__ == "__main__":
    one_rank(Path(sys.argv[1]), json.loads(sys.argv[2])) if "RANK" in os.environ else main()
