"""Scores one step of a run on one of its benchmarks."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from grpo_api import formats
from grpo_api.benchmarks import Benchmark, BenchmarkBase, Score, results_path
from grpo_api.contract import export_path
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.training import ModelSource
from grpo_trainer.benchmarks.contamination import comparison_of, with_contamination
from grpo_trainer.benchmarks.evaluation import evaluate
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Summary
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.benchmarks.protocols import as_stored, differences, with_defaults
from grpo_trainer.benchmarks.scoring import with_gain
from grpo_trainer.benchmarks.subject import Subject
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.runtime.pinning import as_trained, pin_for_benchmark

logger = logging.getLogger(__name__)


B = TypeVar("B", bound=BenchmarkBase)
M = TypeVar("M", bound=ModelSource)
Measure = Callable[[ResultsFolder], tuple[list[ProblemResult], Summary]]


def score_step(
    spec: LanguageRunSpec, run_dir: Path, *, label: str, step: int, devices: tuple[str, ...], graders: Graders
) -> Score:
    benchmark = _benchmark(spec, label, step)

    def measure(folder: ResultsFolder) -> tuple[list[ProblemResult], Summary]:
        generates = not benchmark.completions_path
        pinned, commit = pin_for_benchmark(
            spec, benchmark, run_dir, loads_starting_model=generates and not step
        )
        subject = _subject(pinned, run_dir, step, devices) if generates else None
        results, summary = evaluate(benchmark.at_commit(commit), subject, folder, graders, pinned)
        compare = partial(comparison_of, benchmark.at_commit(commit), as_trained(spec, run_dir))
        return results, with_contamination(summary, results, compare, folder.path.parent)

    return settled(benchmark, run_dir, step, measure)


def settled(benchmark: BenchmarkBase, run_dir: Path, step: int, measure: Measure) -> Score:
    """Gives a step's score, and measures it unless it is stored. A stored one gains a missing comparison."""
    formats.RUN_FOLDER.check_folder(run_dir)
    folder = ResultsFolder(run_dir / results_path(benchmark.label, step))
    with folder.held():
        finished = folder.finished()
        if finished and as_stored(finished[0].benchmark) == as_stored(benchmark):
            _, results, summary = finished
        else:
            results, summary = measure(folder)
        if step and summary.gain is None:
            summary = with_gain(summary, results, _baseline(benchmark, run_dir))
        folder.write_summary(summary)
    logger.info("%s at step %d: %s", benchmark.label, step, summary.model_dump_json(exclude_none=True))
    return Score.model_validate(summary.to_json())


def named_benchmark(benchmarks: Sequence[B], label: str) -> B:
    benchmark = next((each for each in benchmarks if each.label == label), None)
    if benchmark is None:
        raise RunFailure("InvalidSpec", f"spec.benchmarks has no benchmark {label}. Add it again.")
    return benchmark


def _benchmark(spec: LanguageRunSpec, label: str, step: int) -> Benchmark:
    benchmark = named_benchmark(spec.benchmarks, label)
    path = benchmark.completions_path and benchmark.completions_path.replace("{step}", str(step))
    return with_defaults(benchmark.model_copy(update={"completions_path": path}), spec)


def model_of_step(model: M, run_dir: Path, step: int) -> M:
    if not step:
        return model
    export = (run_dir / export_path(step)).absolute()
    if not export.is_dir():
        raise RunFailure("ExportNotFound", f"There is no export {export}, so it cannot be benchmarked.")
    return model.found_in(str(export))


def _subject(spec: LanguageRunSpec, run_dir: Path, step: int, devices: tuple[str, ...]) -> Subject:
    return Subject(model_of_step(spec.model, run_dir, step), "vllm" if devices else "transformers", devices)


def _baseline(benchmark: BenchmarkBase, run_dir: Path) -> list[ProblemResult]:
    finished = ResultsFolder(run_dir / results_path(benchmark.label, 0)).finished()
    if finished is None:
        logger.warning("Step 0 has no results, so there is no gain.")
        return []
    settings, results, _ = finished
    if changed := differences(settings.benchmark, benchmark):
        logger.warning("Step 0 was scored with another %s, so there is no gain.", ", ".join(changed))
        return []
    return results
