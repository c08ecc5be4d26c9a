"""The benchmark Job of a RetrieverRun."""

from functools import partial
from pathlib import Path

from grpo_api import formats
from grpo_api.benchmarks import Score, results_path
from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.benchmarks.contamination import with_contamination
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Summary
from grpo_trainer.benchmarks.job import model_of_step, named_benchmark, settled
from grpo_trainer.retriever.benchmark import Subject, comparison_of, evaluate
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.runtime.pinning import as_trained, pin_for_benchmark
from grpo_trainer.runtime.tracking import tensorboard


def score_step(
    spec: RetrieverRunSpec,
    run_dir: Path,
    *,
    label: str,
    step: int,
    on_gpu: bool,
    sidecar_port: int | None = None,
    reader_key: str | None = None,
) -> Score:
    """Scores one step's export on one benchmark.

    Safe to repeat. What another benchmark has retrieved or asked at this step is not done again.
    """
    benchmark = named_benchmark(spec.benchmarks, label)

    def measure(folder: ResultsFolder) -> tuple[list[ProblemResult], Summary]:
        siblings = [run_dir / results_path(each.label, step) for each in spec.benchmarks]
        for sibling in siblings:  # before a pin is written
            formats.BENCHMARK_RESULTS.check_folder(sibling)
        pinned, _ = pin_for_benchmark(spec, benchmark, run_dir, loads_starting_model=not step)
        device, dtype = ("cuda", spec.dtype) if on_gpu else ("cpu", "float32")
        subject = Subject(
            model_of_step(pinned.model, run_dir, step),
            spec.retrieval,
            device,
            dtype,
            spec.reader,
            partial(ReaderClient, sidecar_port=sidecar_port, key=reader_key),
        )
        results, summary = evaluate(benchmark, subject, folder, dataset=pinned.dataset, siblings=siblings)
        if spec.logging.tensorboard:
            with tensorboard(run_dir / "tensorboard" / label, "eval") as log:
                log(step, summary.means or {})
        compare = partial(comparison_of, benchmark, as_trained(spec, run_dir))
        return results, with_contamination(summary, results, compare, folder.path.parent)

    return settled(benchmark, run_dir, step, measure)
