"""Transitions a second and peak memory of a RetrieverRun's steps, beside a plain one-at-a-time loop.

    python benchmarks/retriever_speed.py QUESTIONS.jsonl [--dtype bfloat16] [--steps 2] [--picks 2]

Both sides train intfloat/e5-small-v2 with Q-RAG's settings, and no dropout or random start, so they make the
same transitions and should print the same losses. The plain loop is the one that the tests hold the trainer
to. Each side is a process of its own, and time is its CPU time, so give it OMP_NUM_THREADS=1.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from huggingface_hub import snapshot_download

from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.retriever.feedback import from_gold
from grpo_trainer.retriever.learner import Learner
from grpo_trainer.retriever.model import Retriever
from grpo_trainer.retriever.streams import Streams
from grpo_trainer.retriever.survey import training_questions
from support.plain_pqn import PlainPQN


def stepper(side, spec):
    questions = training_questions(spec)
    if side == "plain":
        return PlainPQN(spec, [(each.text, each.passages, each.gold) for each in questions]).step
    retriever = Retriever.of(spec.model, spec.retrieval, dtype=spec.dtype)
    learner = Learner(spec, retriever, Streams(spec, questions, from_gold(spec.feedback), 0))
    return lambda: learner.update(learner.explore())["loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--picks", type=int, default=2)
    parser.add_argument("--passes", type=int, default=2, help="micro-batches of 12 in a step")
    parser.add_argument("--side", choices=["plain", "ours"])
    options = parser.parse_args()
    if options.side is None:
        for side in ("plain", "ours"):
            subprocess.run([sys.executable, *sys.argv, "--side", side], check=True)
        return
    model = snapshot_download(
        "intfloat/e5-small-v2",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
        ignore_patterns=["*/*"],
    )
    spec = RetrieverRunSpec.model_validate(
        {
            "model": {"name": model, "dtype": options.dtype, "scoring": "DotProduct"},
            "dataset": {"path": options.questions},
            "retrieval": {"picks": options.picks},
            "algorithm": {"randomTransitions": 0},
            "training": {"gradientAccumulationSteps": options.passes, "dropout": False},
        }
    )
    step, started = stepper(options.side, spec), time.process_time()
    losses = [f"{step():.5f}" for _ in range(options.steps)]
    rate = options.steps * spec.step_size / (time.process_time() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{options.side}: {rate:.2f} transitions a second, {peak:.2f} GiB at most, losses {', '.join(losses)}"
    )


if __name__ == "__main__":
    main()
