"""The benchmark Job of a RetrieverRun."""

from functools import partial
from pathlib import Path

from pydantic.alias_generators import to_snake

from grpo_api import formats
from grpo_api.benchmarks import Score, results_path
from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.benchmarks.contamination import with_contamination
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Summary
from grpo_trainer.benchmarks.job import model_of_step, named_benchmark, settled
from grpo_trainer.retriever.benchmark import comparison_of, evaluate
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.retriever.recorder import Subject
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
        siblings, at_start = (
            [run_dir / results_path(each.label, at) for each in spec.benchmarks] for at in (step, 0)
        )
        for sibling in (*siblings, *at_start):  # before a pin is written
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
            start=spec.model,
        )
        results, summary = evaluate(
            benchmark, subject, folder, dataset=pinned.dataset, siblings=siblings, at_start=at_start
        )
        if spec.logging.tensorboard:
            with tensorboard(run_dir / "tensorboard" / label, "eval") as log:
                leads = {f"{benchmark.name}_over_{to_snake(b.name)}": b.gain for b in summary.baselines or ()}
                log(step, (summary.means or {}) | leads)
        compare = partial(comparison_of, benchmark, as_trained(spec, run_dir))
        return results, with_contamination(summary, results, compare, folder.path.parent)

    return settled(benchmark, run_dir, step, measure)
