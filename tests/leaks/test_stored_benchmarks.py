"""A key among an environment's options is not stored with a benchmark, and the benchmark still gets it."""

from collections import Counter

import pytest

from grpo_api.sweep import GRPOSweep
from grpo_api.validation import parse
from grpo_api.variants import members_of
from grpo_operator.local import folders
from grpo_trainer.benchmarks.folder import ResultsFolder, Settings
from grpo_trainer.benchmarks.job import settled
from grpo_trainer.benchmarks.protocols import differences, with_defaults
from grpo_trainer.benchmarks.scoring import result_of, summary_of
from support.runs import make_spec, manifest, sweep_manifest

KEY = "9f8e7d6c5b4a39281706f5e4"


def rules(level=1):
    return {"mix": [{"name": "custom", "factory": "mine:Game", "options": {"api_key": KEY, "level": level}}]}


def played(trained_on, **benchmark):
    own = {"environment": trained_on, "benchmarks": [{"name": "environment", **benchmark}]}
    return own | {"dataset": None, "rewards": None, "training": {"maxSteps": 2}}


def benchmark_of(environment):
    spec = make_spec(**played(environment))
    return with_defaults(spec.benchmarks[0], spec)


def test_results_hold_no_key_and_are_still_reused_and_compared(tmp_path):
    benchmark = benchmark_of(rules())

    def measure(folder, value):
        folder.begin(Settings(benchmark=benchmark, data=[], versions={}))
        results = [result_of(name, name, [value], [None], name) for name in "abc"]
        folder.write_results(results)
        return results, summary_of(benchmark.label, results, Counter())

    settled(benchmark, tmp_path, 0, lambda folder: measure(folder, 0.0))
    assert settled(benchmark, tmp_path, 2, lambda folder: measure(folder, 1.0)).gain == 1
    assert settled(benchmark, tmp_path, 2, lambda _: pytest.fail("it is scored again")).score == 1
    assert [file for file in tmp_path.rglob("*.json*") if KEY in file.read_text()] == []
    stored = ResultsFolder(tmp_path / "benchmarks/environment/step-000000000").finished()[0].benchmark
    assert differences(stored, benchmark_of(rules(level=2))) == ["environment"]


@pytest.mark.parametrize("stored_limit", [8, 4])
def test_run_of_a_sweep_resumes_with_its_key_or_else_with_its_earlier_benchmarks(tmp_path, stored_limit):
    def member(limit):
        run = manifest(**played(rules(), environment=rules(), limit=limit))
        sweep = parse(GRPOSweep, sweep_manifest(run, grid={"training.seed": [1]}), "test")
        return members_of(sweep, "test")[0].run.to_json()

    folders.save_run(tmp_path, member(stored_limit))
    wanted = member(8)["spec"]["benchmarks"]
    (kept,) = folders.kept_benchmarks(tmp_path, wanted)
    assert (kept["limit"], [kept] == wanted) == (stored_limit, stored_limit == 8)
