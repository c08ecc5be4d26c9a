"""Whether a run's benchmarks can be read, and whether their problems are held out."""

from collections.abc import Callable

from grpo_api.benchmarks import LIVECODEBENCH, Benchmark
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_trainer.benchmarks.contamination import Comparison
from grpo_trainer.benchmarks.problems import ProblemSet
from grpo_trainer.data.benchmark_files import require_livecodebench
from grpo_trainer.preflight.verdicts import error, is_outage, passed, warning
from grpo_trainer.runtime.failures import describe

_PROBLEMS_READ = 100
_DENIED = ("DatasetNotFound", "HubDenied")


def check_benchmark(benchmark: Benchmark, spec: LanguageRunSpec) -> Check:
    """Checks that a benchmark can be read.

    A file only warns, since spec.evaluation may give the benchmark's pods other volumes.
    """
    limit = min(benchmark.limit or _PROBLEMS_READ, _PROBLEMS_READ)
    try:
        if benchmark.name in LIVECODEBENCH and not benchmark.path:
            require_livecodebench(benchmark)
            return passed("benchmarks", f"{benchmark.label}: the Hub offers its files.")
        count = len(ProblemSet(benchmark.model_copy(update={"limit": limit})).problems)
    except Exception as cause:
        if is_outage(cause):
            return warning("benchmarks", "NotChecked", f"benchmark {benchmark.label}: {cause}")
        reason, own = describe(cause, 0).reason, spec.evaluation
        may_have_token = own.env is not None or own.env_from is not None
        is_certain = not benchmark.path and reason in _DENIED and not may_have_token
        if is_certain:
            return error("benchmarks", reason, str(cause))
        return warning("benchmarks", reason, str(cause))
    place = f"of {benchmark.path}" if benchmark.path else "on the Hub"
    return passed("benchmarks", f"{benchmark.label}: the first {count} problems {place} can be read.")


def check_held_out(label: str, compare: Callable[[], Comparison | None]) -> list[Check]:
    """Warns if a benchmark's problems are also in the training data. The benchmark must be readable."""
    try:
        found = comparison.make() if (comparison := compare()) else None
    except Exception as cause:
        return [
            warning(
                "benchmarks", describe(cause, 0).reason, f"{label} was not compared with training: {cause}"
            )
        ]
    if found is None:
        return []
    if not found.seen:
        return [passed("benchmarks", f"{label}: {found}.")]
    fix = "Its score is then not that of unseen problems. Remove them from either side."
    return [
        warning(
            "benchmarks", "ProblemsInTraining", f"{label}: {found}, such as {found.seen[0]!r:.100}. {fix}"
        )
    ]
