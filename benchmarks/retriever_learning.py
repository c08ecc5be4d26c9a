"""Whether a trained retriever beats plain similarity, on questions that it never saw.

    python benchmarks/retriever_learning.py hotpotqa TRAIN.jsonl DEV.jsonl
    python benchmarks/retriever_learning.py chains TRAIN.jsonl DEV.jsonl [--hops 2 3] [--seeds 3]

The files are HotpotQA's. `hotpotqa` holds out each fifth of all their questions in turn, DEV's first.
`chains` takes only its prose from them, and has other names, facts and prose for the test than for training.

`grpo run` trains intfloat/e5-small-v2 on the CPU, and its benchmark Jobs score step 0 and the last step. No
checkpoint is chosen by its score. Intervals are 95%, and paired by question. The same command again resumes.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from retriever_chains import World

from grpo_api.base import Json
from grpo_api.baselines import BASELINES
from grpo_api.benchmarks import results_path
from grpo_api.retrieval import Retrieval
from grpo_trainer.benchmarks.statistics import mean_and_stderr, paired_gain
from grpo_trainer.data.rows import read_file
from grpo_trainer.retriever.questions import Questions
from grpo_trainer.retriever.recorder import FILES, OWN, Picker
from grpo_trainer.retriever.scores import fact_f1
from support.runs import merged

_FOLDS, _LENGTH, _TRAINING_QUESTIONS, _TEST_QUESTIONS = 5, 32, 2000, 300
_SPEC = {
    "model": {"name": "intfloat/e5-small-v2", "dtype": "bfloat16"},
    "algorithm": {"randomTransitions": 0},
    "training": {
        "warmupSteps": 3,
        "perDeviceBatchSize": 32,
        "gradientAccumulationSteps": 1,
        "dropout": False,
    },
    "checkpoints": {"every": "100%"},
    "preflight": {"enabled": False},
}


def lines(file: Path) -> list[Json]:
    return list(map(json.loads, file.read_text().splitlines()))


@dataclass(frozen=True)
class Trial:
    folder: Path
    training: list[Json]
    tests: dict[str, list[Json]]
    spec: Json

    def _written(self, name: str, rows: list[Json]) -> str:
        (file := self.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(file.absolute())

    def train(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        tests = [
            {"name": "fact_f1", "alias": name, "path": self._written(name, rows)}
            for name, rows in self.tests.items()
        ]
        spec = self.spec | {"dataset": {"path": self._written("train", self.training)}, "benchmarks": tests}
        kind = {"apiVersion": "grpo-operator.dev/v1alpha1", "kind": "RetrieverRun"}
        manifest = self._written("manifest", [kind | {"metadata": {"name": "learning"}, "spec": spec}])
        command = [sys.executable, "-m", "grpo_cli", "run", manifest, "--dir", str(self.folder / "run")]
        subprocess.run(command, check=True, stdout=sys.stderr)

    def scores(self, test: str, picker: Picker, *, is_trained: bool) -> list[list[float]]:
        results = self.folder / "run" / results_path(test, self.spec["training"]["maxSteps"] * is_trained)
        questions = Questions(read_file(self.folder / f"{test}.jsonl"), Retrieval(), needs_answers=False)
        pairs = zip(lines(results / FILES[picker]), questions, strict=True)
        return [[fact_f1(row["chosen"], question.gold)] for row, question in pairs]


def report(title: str, trials: list[Trial], test: str) -> None:
    def pooled(picker: Picker, *, is_trained: bool = False) -> list[list[float]]:
        return [each for trial in trials for each in trial.scores(test, picker, is_trained=is_trained)]

    baselines = {text: pooled(name) for name, text in BASELINES.items()}
    own = {"step 0": pooled(OWN), "trained": pooled(OWN, is_trained=True)}
    print(f"{title}, {len(own['trained'])} questions", flush=True)
    for name, values in (baselines | own).items():
        mean, error = mean_and_stderr(values)
        gains = {other: paired_gain(its, values) for other, its in baselines.items() if name in own}
        leads = "".join(f"; over {o} {g.mean:+.3f} ({g.low:+.3f} to {g.high:+.3f})" for o, g in gains.items())
        print(f"  {name}: {mean:.3f} ± {error:.3f}{leads}", flush=True)


def folds(options: argparse.Namespace) -> Iterator[Trial]:
    rows = lines(options.dev) + lines(options.train)
    spec = merged(_SPEC, {"training": {"learningRate": 5e-5, "maxSteps": 24}})
    for fold in range(_FOLDS):
        start, end = (len(rows) * at // _FOLDS for at in (fold, fold + 1))
        own = merged(merged(spec, {"training": {"seed": fold}}), options.set)
        tests = {"held-out": rows[start:end]}
        yield Trial(options.dir / f"hotpotqa-{fold}", rows[:start] + rows[end:], tests, own)


def prose_of(file: Path) -> set[str]:
    sentences = (each.strip() for row in lines(file) for _, paragraph in row["context"] for each in paragraph)
    return {each for each in sentences if 30 < len(each) < 120}


def chains(options: argparse.Namespace, hops: int, seed: int) -> Trial:
    unseen, names = prose_of(options.dev), set[str]()
    known = World(f"training {seed}", sorted(prose_of(options.train) - unseen), names)
    other = World(f"test {seed}", sorted(unseen), names)
    tests = {
        name: [other.question(hops, length) for _ in range(_TEST_QUESTIONS)]
        for name, length in (("short", _LENGTH), ("long", 10 * _LENGTH))
    }
    own = {"retrieval": {"picks": hops}, "training": {"learningRate": 1e-4, "maxSteps": 40, "seed": seed}}
    training = [known.question(hops, _LENGTH) for _ in range(_TRAINING_QUESTIONS)]
    spec = merged(merged(_SPEC, own), options.set)
    return Trial(options.dir / f"chains-{hops}-{seed}", training, tests, spec)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["hotpotqa", "chains"])
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--hops", type=int, nargs="+", choices=[2, 3], default=[2, 3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", type=json.loads, default={}, help="changes to the spec, as JSON")
    parser.add_argument("--dir", type=Path, default=Path("runs/retriever-learning"))
    options = parser.parse_args()
    if options.task == "hotpotqa":
        for trial in (trials := list(folds(options))):
            trial.train()
            report(trial.folder.name, [trial], "held-out")
        report("All folds", trials, "held-out")
        return
    for hops in options.hops:
        for trial in (trials := [chains(options, hops, seed) for seed in range(options.seeds)]):
            trial.train()
            for test in trial.tests:
                report(f"{trial.folder.name}, {test}", [trial], test)
        for test in trials[0].tests:
            report(f"{hops} hops, all seeds, {test}", trials, test)


if __name__ == "__main__":
    main()
