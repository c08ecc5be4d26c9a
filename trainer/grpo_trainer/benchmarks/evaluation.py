"""One model on one benchmark, from the problems to the summary. The Job and `grpo eval` both call this."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from grpo_api.benchmarks import PLAYED, Benchmark
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks import played
from grpo_trainer.benchmarks.completion_files import read_completions
from grpo_trainer.benchmarks.completions import Completion
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Settings, Summary
from grpo_trainer.benchmarks.generation import Generation
from grpo_trainer.benchmarks.marking import Graders, Marker
from grpo_trainer.benchmarks.problems import ProblemSet
from grpo_trainer.benchmarks.progress import logged
from grpo_trainer.benchmarks.scoring import repeats, summary_of, with_worst_values
from grpo_trainer.benchmarks.subject import Subject
from grpo_trainer.benchmarks.versions import versions


def evaluate(
    benchmark: Benchmark,
    subject: Subject | None,
    folder: ResultsFolder,
    graders: Graders,
    spec: RunSpec | None = None,
) -> tuple[list[ProblemResult], Summary]:
    """Scores a model on a benchmark. The caller writes the summary, last.

    It takes a benchmark `with_defaults` and a folder that is `held`.
    Raises InputError or RewardError for what the user must fix, and Outage for what may pass.
    """
    if benchmark.name in PLAYED:
        assert subject
        return played.evaluate(
            benchmark, subject, folder, graders, spec if isinstance(spec, GRPORunSpec) else None
        )
    with Marker(benchmark, graders) as marker:
        problems = ProblemSet(benchmark)
        settings = Settings(benchmark=benchmark, data=list(map(str, problems.files)), versions=versions())
        counts = Counter(empty_prompts=problems.empty)
        if benchmark.completions_path:
            completions = read_completions(benchmark, problems.problems)
            folder.begin(settings)
        else:
            assert subject, "without a file of completions there must be a model"
            generation = Generation(subject, benchmark, problems.problems)
            counts["clamped"] = generation.clamped
            folder.begin(settings.model_copy(update={"generation": generation.describe()}))
            completions = generation.complete(folder)
        results = list(logged(marker.mark(problems, completions), len(problems.problems), "problems graded"))
    results = with_worst_values(results)
    folder.write_results(results)
    return results, _summarize(benchmark, results, completions, counts)


def _summarize(
    benchmark: Benchmark,
    results: Sequence[ProblemResult],
    completions: Sequence[Completion],
    counts: Counter[str],
) -> Summary:
    mishaps = Counter(
        repeated_problems=repeats(results),
        prompts_too_long=len({each.id for each in completions if each.finish == "prompt_too_long"}),
        truncated=sum(each.finish == "length" for each in completions),
    )
    lengths = [each.tokens for each in completions if each.tokens is not None]
    return summary_of(
        benchmark.label,
        results,
        counts + mishaps,
        mean_tokens=fmean(lengths) if lengths else None,
        advice=f"Check the answers or tests in {benchmark.path or 'its data'}, and the reward's column.",
    )
