"""Whether training raises fact F1 on HotpotQA questions that it never saw, beside two baselines.

    python benchmarks/retriever_learning.py TRAIN.jsonl DEV.jsonl [--dir runs/retriever-learning]

`grpo run` trains intfloat/e5-small-v2 on the CPU, and its benchmark Jobs score step 0 and the last step. No
checkpoint is chosen by its score. Top-2 similarity is the same model used as its makers say: with its
prefixes, by cosine. Intervals are 95%, and those of differences are paired by question.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from grpo_api.benchmarks import results_path
from grpo_api.retrieval import Retrieval
from grpo_trainer.benchmarks.statistics import mean_and_stderr, paired_gain
from grpo_trainer.data.rows import read_file
from grpo_trainer.retriever.questions import Questions
from grpo_trainer.retriever.scores import fact_f1

MODEL, STEPS, PASSAGE_TOKENS = "intfloat/e5-small-v2", 70, 96


def manifest(train, dev):
    spec = {
        "model": {"name": MODEL, "dtype": "bfloat16"},
        "dataset": {"path": str(train.absolute())},
        "retrieval": {"maxPassageTokens": PASSAGE_TOKENS},
        "algorithm": {"alpha": 0.02, "tau": 0.2, "randomTransitions": 0},
        "training": {
            "learningRate": 5e-5,
            "warmupSteps": 3,
            "maxSteps": STEPS,
            "perDeviceBatchSize": 32,
            "gradientAccumulationSteps": 1,
            "dropout": False,
            "seed": 42,
        },
        "checkpoints": {"every": STEPS},
        "benchmarks": [{"name": "fact_f1", "path": str(dev.absolute())}],
    }
    kind = {"apiVersion": "grpo-operator.dev/v1alpha1", "kind": "RetrieverRun"}
    return kind | {"metadata": {"name": "learning"}, "spec": spec}


@torch.no_grad()
def by_similarity(questions, tokens):
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    def embed(text):
        ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt")
        return torch.nn.functional.normalize(model(**ids).last_hidden_state[0].mean(0), dim=0)

    for question in questions:
        cosines = torch.stack([embed(f"passage: {p}") for p in question.passages]) @ embed(
            f"query: {question.text}"
        )
        yield [fact_f1(cosines.topk(2).indices.tolist(), question.gold)]


def scored(folder, step):
    lines = (folder / results_path("fact_f1", step) / "results.jsonl").read_text().splitlines()
    return [json.loads(line)["values"] for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--dir", type=Path, default=Path("runs/retriever-learning"))
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)
    (file := options.dir / "manifest.json").write_text(json.dumps(manifest(options.train, options.dev)))
    subprocess.run([sys.executable, "-m", "grpo_cli", "run", file, "--dir", options.dir / "run"], check=True)
    questions = list(Questions(read_file(options.dev), Retrieval(), needs_answers=False))
    trained = scored(options.dir / "run", STEPS)
    others = {
        "Random choice, expected": [
            [2 * 2 * len(q.gold) / len(q.passages) / (2 + len(q.gold))] for q in questions
        ],
        f"Top-2 similarity, {PASSAGE_TOKENS} tokens": list(by_similarity(questions, PASSAGE_TOKENS)),
        "Top-2 similarity, 512 tokens": list(by_similarity(questions, 512)),
        "Untrained": scored(options.dir / "run", 0),
    }
    for name, values in (others | {"Trained": trained}).items():
        (mean, error), gain = mean_and_stderr(values), paired_gain(values, trained)
        lead = f"; trained leads by {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" * (name in others)
        print(f"{name}: {mean:.3f} ({mean - 1.96 * error:.3f} to {mean + 1.96 * error:.3f}){lead}")


if __name__ == "__main__":
    main()
