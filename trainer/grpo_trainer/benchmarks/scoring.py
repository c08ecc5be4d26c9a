"""Turns the results of problems into a score: what is wrong, what is one problem, and what is no score."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from grpo_api.gains import verdict_of
from grpo_trainer.benchmarks.folder import ProblemResult, Summary
from grpo_trainer.benchmarks.statistics import mean_and_stderr, paired_gain, pass_rates
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.rewards.judge import reward as judge

NO_VALUE = "no_value"
UNREADABLE = (NO_VALUE, "reward_errors", "reward_timeouts")
"""The events of completions that a user's reward could not value."""
_ERRORED = (*UNREADABLE, *judge.FAILURES, "error_episodes", "timed_out_episodes", "prompt_too_long_episodes")


def result_of(
    name: str, digest: str, values: list[float | None], events: list[str | None], question: str
) -> ProblemResult:
    judged = [value for value in values if value is not None]
    return ProblemResult(name, digest, fmean(judged) if judged else None, values, events, question)


def _judged(result: ProblemResult) -> list[float]:
    return [value for value in result.values if value is not None]


def with_worst_values(
    results: Sequence[ProblemResult], others: Sequence[ProblemResult] = ()
) -> list[ProblemResult]:
    """Gives each unreadable completion the lowest value of any here or in `others`, and at best 0."""
    worst = min([0.0, *(value for each in (*results, *others) for value in _judged(each))])

    def settled(result: ProblemResult) -> ProblemResult:
        pairs = zip(result.values, result.events, strict=True)
        values = [worst if event in UNREADABLE else value for value, event in pairs]
        return replace(result, values=values, score=fmean(v for v in values if v is not None))

    return [settled(each) if set(each.events) & set(UNREADABLE) else each for each in results]


def values_by_question(results: Sequence[ProblemResult]) -> list[list[float]]:
    """Gives the values of each problem that has any. Rows or puzzles that ask the same are one problem."""
    values = defaultdict(list)
    for result in results:
        values[result.problem].extend(_judged(result))
    return [each for each in values.values() if each]


def summary_of(
    label: str,
    results: Sequence[ProblemResult],
    counts: Counter[str],
    *,
    mean_tokens: float | None = None,
    means: dict[str, float] | None = None,
    advice: str = "",
) -> Summary:
    """Sums up the results. Raises RunFailure, with the `advice`, if under half of the problems are judged."""
    values, asked = values_by_question(results), len({result.problem for result in results})
    events = Counter(event for result in results for event in result.events if event)
    if 2 * len(values) < asked:
        unjudged = Counter(e for each in results if each.score is None for e in each.events if e)
        cause = "".join(f" ({event.replace('_', ' ')})" for event, _ in unjudged.most_common(1))
        raise RunFailure(
            "NothingToScore",
            f"benchmark {label}: {f'only {len(values)}' if values else 'none'} of the {asked} problems can "
            f"be judged{cause}, and a score needs half of them. {advice}",
        )
    score, stderr = mean_and_stderr(values)
    return Summary(
        benchmark=label,
        score=score,
        stderr=stderr,
        problem_count=len(values),
        unjudged_problems=asked - len(values) or None,
        errored_answers=sum(events[event] for event in _ERRORED) or None,
        completions=sum(map(len, values)),
        pass_at_k=pass_rates(values),
        mean_tokens=mean_tokens,
        counts=dict(counts + Counter(unjudged_problems=asked - len(values)) + events),
        means=means,
    )


def repeats(results: Sequence[ProblemResult]) -> int:
    return len(results) - len({result.problem for result in results})


def with_gain(
    summary: Summary, results: Sequence[ProblemResult], baseline: Sequence[ProblemResult]
) -> Summary:
    """Adds the paired difference, on the problems that both have judged. With none, it adds nothing."""
    # One worst value for both, or a model could gain by making its wrong answers unreadable.
    after = with_worst_values(results, baseline)
    before = {(each.id, each.digest): _judged(each) for each in with_worst_values(baseline, results)}
    pairs: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for result in after:
        if (old := before.get((result.id, result.digest))) and (new := _judged(result)):
            pairs[result.problem][0].extend(old)
            pairs[result.problem][1].extend(new)
    if not pairs:
        return summary
    gain = paired_gain([old for old, _ in pairs.values()], [new for _, new in pairs.values()])
    if after != list(results):
        score, stderr = mean_and_stderr(values_by_question(after))
        summary = summary.model_copy(update={"score": score, "stderr": stderr})
    return summary.model_copy(
        update={
            "gain": gain.mean,
            "gain_low": gain.low,
            "gain_high": gain.high,
            "verdict": verdict_of(gain.low, gain.high),
            "paired_problems": len(pairs),
        }
    )
