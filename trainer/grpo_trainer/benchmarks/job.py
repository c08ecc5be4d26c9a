"""Scores one step of a run on one of its benchmarks."""

import logging
from pathlib import Path

from grpo_api.benchmarks import Benchmark, Score, results_path
from grpo_api.contract import export_path
from grpo_api.language_spec import LanguageRunSpec
from grpo_trainer.benchmarks.evaluation import evaluate, with_gain
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder
from grpo_trainer.benchmarks.generation import Subject
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.benchmarks.protocols import differences, with_defaults
from grpo_trainer.failures import RunFailure

logger = logging.getLogger(__name__)


def score_step(
    spec: LanguageRunSpec, run_dir: Path, *, label: str, step: int, devices: tuple[str, ...], graders: Graders
) -> Score:
    """Safe to repeat. A finished folder needs no export, and only gains a comparison that it lacked."""
    benchmark = _benchmark(spec, label, step)
    folder = ResultsFolder(run_dir / results_path(label, step))
    with folder.held():
        finished = folder.finished()
        if finished and finished[0].benchmark == benchmark:
            _, results, summary = finished
        else:
            subject = None if benchmark.completions_path else _subject(spec, run_dir, step, devices)
            results, summary = evaluate(benchmark, subject, folder, graders)
        if step and summary.gain is None:
            summary = with_gain(summary, results, _baseline(benchmark, run_dir))
        folder.write_summary(summary)
    logger.info("%s at step %d: %s", label, step, summary.model_dump_json(exclude_none=True))
    return Score.model_validate(summary.to_json())


def _benchmark(spec: LanguageRunSpec, label: str, step: int) -> Benchmark:
    benchmark = next((each for each in spec.benchmarks if each.label == label), None)
    if benchmark is None:
        raise RunFailure("InvalidSpec", f"spec.benchmarks has no benchmark {label}. Add it again.")
    path = benchmark.completions_path and benchmark.completions_path.replace("{step}", str(step))
    return with_defaults(benchmark.model_copy(update={"completions_path": path}), spec)


def _subject(spec: LanguageRunSpec, run_dir: Path, step: int, devices: tuple[str, ...]) -> Subject:
    model = spec.model
    if step:
        export = (run_dir / export_path(step)).absolute()
        if not export.is_dir():
            raise RunFailure("ExportNotFound", f"There is no export {export}, so it cannot be benchmarked.")
        model = model.found_in(str(export))
    return Subject(model, "vllm" if devices else "transformers", devices)


def _baseline(benchmark: Benchmark, run_dir: Path) -> list[ProblemResult]:
    finished = ResultsFolder(run_dir / results_path(benchmark.label, 0)).finished()
    if finished is None:
        logger.warning("Step 0 has no results, so there is no gain.")
        return []
    settings, results, _ = finished
    if changed := differences(settings.benchmark, benchmark):
        logger.warning("Step 0 was scored with another %s, so there is no gain.", ", ".join(changed))
        return []
    return results
