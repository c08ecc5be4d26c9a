"""Runs the checks in the test's own process."""

from grpo_api.validation import parse_run
from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.surroundings import Surroundings
from support.runs import merged, rows_file, tiny_manifest

SUMS = [{"prompt": f"What is {n} + 1?", "solution": str(n + 1)} for n in range(40)]
ACCURACY = [{"name": "accuracy"}]


def spec_of(document):
    return parse_run(document, "test").spec


def check(folder, model_dir, rows=SUMS, here=None, make=tiny_manifest, **spec):
    dataset = {"dataset": {"path": rows_file(folder, rows)}}
    document = make(model_dir)
    document["spec"] = merged(merged(document["spec"], dataset), spec)
    return inspect(spec_of(document), here or Surroundings())


def troubles(checks):
    return [(check.name, check.level, check.reason) for check in checks if check.level != "Passed"]


def said(checks, name):
    return " ".join(check.message for check in checks if check.name == name)
