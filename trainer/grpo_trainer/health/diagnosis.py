"""Turns a history into findings."""

import math
from dataclasses import dataclass

from grpo_api.baselines import hardest, not_beaten
from grpo_api.findings import OF_SPEED, Finding, FindingReason
from grpo_trainer.health.curve import Curve
from grpo_trainer.health.history import (
    CUT_OFF,
    EQUAL_BATCHES,
    EQUAL_GROUPS,
    GRADING_ERRORS,
    History,
)
from grpo_trainer.health.progress_rules import abandoned_task, judge_progress
from grpo_trainer.health.sampler_rules import off_policy, stale_weights
from grpo_trainer.health.source_findings import with_sources
from grpo_trainer.health.wait_rules import long_wait
from grpo_trainer.health.wording import finding, way_back

_RECENT_STEPS = 50
_RECENT_ROWS = 10
_OF_PROGRESS: tuple[FindingReason, ...] = ("Collapsed", "RewardHacking", "NotImproving")
_GRAVEST_FIRST: tuple[FindingReason, ...] = (
    *("Diverged", "NoUpdates", "GradingErrors", "OffPolicy", "StaleWeights", "NoSignal", "Truncated"),
    *_OF_PROGRESS,
    *("NoBetterThanSimilarity", "NoCheckpoints", *OF_SPEED, "TooEarly"),
)


def diagnose(history: History) -> list[Finding]:
    """Returns the findings that hold at the history's last step, gravest first, each reason at most once."""
    totals = _of_totals(history)
    of_sources = [(source, each) for source, own in history.sources for each in _of_source(own)]
    if not of_sources:
        return totals
    found = with_sources(totals, of_sources)
    if any(each.reason in _OF_PROGRESS for each in found):
        found = [each for each in found if each.reason != "TooEarly"]
    return sorted(found, key=lambda each: _GRAVEST_FIRST.index(each.reason))


def _of_source(history: History) -> list[Finding]:
    """What the other sources of a mixture can hide in the totals."""
    found = [abandoned_task(history) or judge_progress(history), _no_signal(history), _truncated(history)]
    return [each for each in found if each and each.reason != "TooEarly"]


def _of_totals(history: History) -> list[Finding]:
    diverged, no_updates, abandoned = _diverged(history), _no_updates(history), abandoned_task(history)
    progress = judge_progress(history)
    if abandoned and progress and progress.reason == abandoned.reason:
        progress = None
    too_early = progress if progress and progress.reason == "TooEarly" else None
    far_off = off_policy(history)
    found = [
        diverged,
        no_updates,
        abandoned,
        _grading_errors(history),
        far_off,
        stale_weights(history),
        _no_signal(history),
        _truncated(history),
        None if too_early else progress,
        _no_better_than_similarity(history),
        _no_checkpoints(history),
        long_wait(history, may_be_staler=not (far_off or diverged)),
        None if diverged or no_updates or abandoned else too_early,
    ]
    return [each for each in found if each]


def _diverged(history: History) -> Finding | None:
    if (stretch := history.stability.divergence()) is None:
        return None
    return finding(
        history,
        "Diverged",
        f"No update has been sound since step {stretch.first_step}. At step {stretch.last_step}, "
        f"{stretch.evidence}.",
        ("Start again." if stretch.first_step == 1 else way_back(history, stretch.first_step - 1))
        + " Lower {learning_rate}, keep {max_grad_norm} on, and prefer bfloat16 to float16.",
        stretch.first_step,
    )


def _no_updates(history: History) -> Finding | None:
    if (stretch := history.updates.standstill()) is None:
        return None
    return finding(
        history,
        "NoUpdates",
        f"Nothing is updated: the gradient is exactly 0 in steps {stretch.first_step} to "
        f"{stretch.last_step}, though rewards differ.",
        "Likely causes: frozen weights or adapters; every token masked, by {mask_truncated_completions} or "
        "by the correction for vLLM's probabilities; sampling so cold that each token is certain; or, with "
        "{scale_rewards} batch, rewards that differ only between groups.",
        stretch.first_step,
    )


def _grading_errors(history: History) -> Finding | None:
    before = max(history.step - _RECENT_STEPS, 0)
    counts = {cause: history.curve(name).sum_after(before) for name, cause in GRADING_ERRORS.items()}
    if not (causes := [f"{cause} for {count:,.0f}" for cause, count in counts.items() if count > 0]):
        return None
    return finding(
        history,
        "GradingErrors",
        f"Of the completions in steps {before + 1} to {history.step}, {', and '.join(causes)}.",
        "The trainer's log (`grpo logs`) has the cause and the row. Fix the reward or the data.",
    )


@dataclass(frozen=True)
class _Share:
    recent: float
    overall: float
    steps: str


def _share_above(curve: Curve, limit: float) -> _Share | None:
    if len(curve) < _RECENT_ROWS:
        return None
    values = curve.recent(_RECENT_STEPS, min_rows=_RECENT_ROWS)
    mean = sum(values) / len(values)
    # In the first steps a few unlucky prompts can make the share, so it must pass the limit beyond noise.
    is_young = curve.steps[-1] < _RECENT_STEPS
    margin = 2 * math.hypot(*(value - mean for value in values)) / len(values) if is_young else 0
    if mean - margin < limit - 1e-6:
        return None
    return _Share(mean, curve.mean(), f"steps {curve.steps[-len(values)]} to {curve.steps[-1]}")


def _no_signal(history: History) -> Finding | None:
    is_exact = EQUAL_GROUPS in history.curves
    if (share := _share_above(history.curve(EQUAL_GROUPS if is_exact else EQUAL_BATCHES), 0.5)) is None:
        return None
    return finding(
        history,
        "NoSignal",
        f"In {share.steps}, {'' if is_exact else 'at least '}{share.recent:.0%} of groups had equal rewards "
        f"({share.overall:.0%} over the run), and such groups teach nothing.",
        "Use prompts that the model solves only sometimes, give partial credit, or raise {num_generations} "
        "or {temperature}.",
    )


def _truncated(history: History) -> Finding | None:
    if (share := _share_above(history.curve(CUT_OFF), 0.25)) is None:
        return None
    return finding(
        history,
        "Truncated",
        f"In {share.steps}, {share.recent:.0%} of completions were cut off at the token limit "
        f"({share.overall:.0%} over the run).",
        "Raise {max_completion_length}, ask for shorter answers, or set {mask_truncated_completions}.",
    )


def _no_better_than_similarity(history: History) -> Finding | None:
    label = history.main_benchmark
    if not any(scores := history.scores.get(label, {})):  # only step 0
        return None
    step = max(scores, key=lambda each: scores[each].score)
    return not_beaten(label, step, hardest(scores[step].baselines))


def _no_checkpoints(history: History) -> Finding | None:
    every, total = history.save_steps, history.total_steps
    if not (every and total and every > total):
        return None
    loss = "loses all since the last save by time" if history.spec else "loses all of it"
    return finding(
        history,
        "NoCheckpoints",
        f"The run saves every {every} steps but has only {total}, so a fault before the end {loss}.",
        f"Set {{save_steps}} to about {max(1, total // 10)}.",
    )
