"""Problems, commands and runs for the tests of benchmarks."""

import base64
import json
import os
import pickle
import subprocess
import sys
import zlib

from grpo_api.benchmarks import Benchmark
from grpo_api.contract import Env
from grpo_api.reports import Result
from grpo_api.run import GRPORun
from grpo_trainer.benchmarks.evaluation import evaluate
from grpo_trainer.benchmarks.folder import ResultsFolder
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.benchmarks.problems import ProblemSet
from grpo_trainer.benchmarks.protocols import with_defaults

# A reward that needs no worker process: 1 for a completion that starts with a letter.
LETTER = {"name": "format", "pattern": "[A-Za-z].*"}


def sums(count):
    return [
        {"id": f"sum-{n}", "prompt": f"What is {n} + {n * n}?", "solution": n + n * n} for n in range(count)
    ]


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def lcb_row(name, public, private=(), *, function=None, **fields):
    """A problem as LiveCodeBench publishes it. Each test is a pair of input and output."""

    def cases(tests):
        kind = "functional" if function else "stdin"
        return json.dumps([{"input": given, "output": wanted, "testtype": kind} for given, wanted in tests])

    return {
        "question_id": name,
        "question_content": f"Solve {name}.",
        "contest_date": "2024-08-01T00:00:00",
        "starter_code": f"class Solution:\n    def {function}(self" if function else "",
        "public_test_cases": cases(public),
        "private_test_cases": packed(cases(private)),
        "metadata": json.dumps({"func_name": function} if function else {}),
        **fields,
    }


def benchmark(name, **fields):
    text = json.dumps({"name": name, **fields}, default=str)
    return with_defaults(Benchmark.model_validate_json(text))


def problems_of(name, **fields):
    return ProblemSet(benchmark(name, **fields))


def run(folder, name, subject=None, graders=None, **fields):
    """The results and the summary of one evaluation in this process."""
    results = ResultsFolder(folder)
    with results.held():
        return evaluate(benchmark(name, **fields), subject, results, graders or Graders())


def grpo_eval(folder, *arguments, python=sys.executable, **variables):
    command = [python, "-m", "grpo_cli", "eval", *map(str, arguments)]
    env = os.environ | variables
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)


def summary_of(ran):
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def make_run(model, *benchmarks, **spec):
    document = {
        "apiVersion": "grpo-operator.dev/v1alpha1",
        "kind": "GRPORun",
        "metadata": {"name": "sums"},
        "spec": {
            "model": {"name": model},
            "dataset": {"path": "train.jsonl"},
            "rewards": [{"name": "accuracy"}],
            "benchmarks": benchmarks,
            **spec,
        },
    }
    return GRPORun.model_validate_json(json.dumps(document, default=str))


def run_job(folder, grpo_run, label, step, *options, **variables):
    """The result that the Job's process leaves. Its exit status must agree."""
    run_file, result_file = folder / "run.json", folder / "result.json"
    run_file.write_text(grpo_run.model_dump_json(exclude_none=True))
    result_file.write_text("")
    env = {Env.RUN_FILE: str(run_file), Env.RUN_DIR: str(folder / "run"), Env.RESULT_FILE: str(result_file)}
    command = [sys.executable, "-m", "grpo_trainer.benchmarks", f"--benchmark={label}", f"--step={step}"]
    ran = subprocess.run(
        [*command, "--gpus=0", *options], env=os.environ | env | variables, capture_output=True, timeout=900
    )
    result = Result.model_validate_json(result_file.read_bytes())
    assert (ran.returncode, result.score is None) == ((1, True) if result.failure else (0, False)), ran.stderr
    return result
