"""The checkpoints in a status: which it lists, which is the best, and whose export may go."""

import math
from statistics import NormalDist

from grpo_api.baselines import hardest, not_beaten
from grpo_api.contract import export_path
from grpo_api.gains import verdict_of
from grpo_api.run_spec import RunSpec
from grpo_api.series import count_between, steps_after
from grpo_api.status import MAX_EXPORTS, BenchmarkResult, Best, Checkpoint, Status
from grpo_operator.status import changed


def is_benchmarked(entry: Checkpoint, spec: RunSpec) -> bool:
    """Whether each benchmark has ended, with a score or without, and none is to run again now."""
    return sum(not result.is_due for result in entry.benchmarks) >= len(spec.benchmarks)


def awaits_score(entry: Checkpoint, spec: RunSpec) -> bool:
    """Whether a benchmark has failed on an export of which there is no other copy."""
    has_failed = any(result.error for result in entry.benchmarks)
    return bool(has_failed and entry.path and not entry.commit and spec.evaluation.keep_unscored)


def has_unlisted_exports(status: Status) -> bool:
    return any(steps_after(status.exported, status.checkpoints[-1].step if status.checkpoints else 0))


def _is_last(entry: Checkpoint, status: Status) -> bool:
    return bool(status.is_export_list_final) and not any(steps_after(status.exported, entry.step))


def _is_best_or_last(entry: Checkpoint, status: Status, spec: RunSpec) -> bool:
    """Only once that is certain, since a model that has been uploaded takes room on the Hub for good."""
    if status.best is None or status.best.step != entry.step:
        return _is_last(entry, status)
    entries = status.checkpoints
    is_ranked = _is_last(entries[-1], status) and all(is_benchmarked(each, spec) for each in entries)
    return is_ranked or _is_last(entry, status)


def needs_upload(entry: Checkpoint, status: Status, spec: RunSpec) -> bool:
    if not (spec.hub.repo and entry.path) or entry.commit:
        return False
    return spec.hub.publish == "All" or _is_best_or_last(entry, status, spec)


def needs_card(entry: Checkpoint, spec: RunSpec) -> bool:
    return bool(
        entry.commit and spec.benchmarks and is_benchmarked(entry, spec) and not entry.card_has_scores
    )


def _first_diverged_step(status: Status) -> float:
    return min((f.since_step or 1 for f in status.findings if f.reason == "Diverged"), default=math.inf)


def spent(status: Status, spec: RunSpec) -> list[Checkpoint]:
    """The entries whose export nothing needs any more."""
    best, older = status.best, status.checkpoints[: -spec.checkpoints.keep]

    def may_be_best(entry: Checkpoint) -> bool:
        result = entry.result(spec.best_by)
        has_score = result is not None and result.score is not None
        is_open = best is None or entry.step == best.step or entry.step > best.through_step
        return has_score and is_open and entry.step < _first_diverged_step(status)

    return [
        entry
        for entry in older
        if entry.step
        and is_benchmarked(entry, spec)
        and not (needs_upload(entry, status, spec) or may_be_best(entry))
        and not awaits_score(entry, spec)
    ]


def with_entry(status: Status, step: int, **fields: object) -> Status:
    entries = [e.model_copy(update=fields) if e.step == step else e for e in status.checkpoints]
    return changed(status, checkpoints=entries)


def admitted(status: Status, spec: RunSpec) -> Status:
    """Lists new exports, in place of old ones that are done with. The rest wait their turn on the volume."""
    entries = list(status.checkpoints)
    # Step 0 waits until the data has loaded, so that a run that cannot start spends nothing on it.
    if spec.benchmarks and not entries and status.progress and status.progress.total_steps:
        entries.append(Checkpoint(step=0))
    removable = [entry for entry in spent(status, spec) if not needs_card(entry, spec)]
    for step in steps_after(status.exported, entries[-1].step if entries else 0):
        if len(entries) == MAX_EXPORTS:
            if not removable:
                break
            entries.remove(removable.pop(0))
        entries.append(Checkpoint(step=step, path=export_path(step)))
    return changed(status, checkpoints=entries)


def _widened(gain: float | None, end: float | None, compared: int) -> float | None:
    """Bonferroni's correction: the best of many equal models is well above their mean by luck alone."""
    if gain is None or end is None:
        return None
    quantile = NormalDist().inv_cdf
    return round(gain + (end - gain) * quantile(1 - 0.025 / compared) / quantile(0.975), 6)


def _scores_so_far(status: Status, spec: RunSpec) -> dict[int, BenchmarkResult]:
    """Up to the first that is still to come, so that the outcome does not depend on which Job was quicker."""
    scores = {}
    for entry in status.checkpoints:
        if (result := entry.result(spec.best_by)) is None:
            break
        if result.score is not None:
            scores[entry.step] = result
    return scores


def _beats(result: BenchmarkResult, start: BenchmarkResult | None) -> bool:
    """The gain counts too, since the two scores may cover different problems."""
    is_higher = start is None or (result.score or 0) > (start.score or 0)
    return is_higher and (result.gain is None or result.gain > 0)


def _best(status: Status, scores: dict[int, BenchmarkResult]) -> Best | None:
    """Exports that have left the list were scored, and were not the best. They still count as compared."""
    start, sound = scores.get(0), [step for step in scores if 0 < step < _first_diverged_step(status)]
    at_hand = {entry.step for entry in status.checkpoints if entry.path or entry.commit}
    contenders = [step for step in sound if step in at_hand and _beats(scores[step], start)]
    if not (contenders or (start and len(scores) > 1)):
        return None
    step, through = (
        max(contenders, key=lambda each: scores[each].score or 0, default=0),
        max(sound, default=0),
    )
    listed = {entry.step for entry in status.checkpoints}

    def compared_after(after: int) -> int:
        return sum(each > after for each in sound) + count_between(
            status.exported, after, through, but=listed
        )

    compared, top = compared_after(0), scores[step]
    low, high = (_widened(top.gain, end, max(compared, 1)) for end in (top.gain_low, top.gain_high))
    baselines = [
        each.model_copy(
            update={
                end: _widened(each.gain, getattr(each, end), max(compared, 1))
                for end in ("gain_low", "gain_high")
            }
        )
        for each in top.baselines or ()
    ]
    return Best(
        step=step,
        benchmark=top.name,
        score=top.score or 0.0,
        gain=top.gain,
        gain_low=low,
        gain_high=high,
        verdict=verdict_of(low, high),
        is_beyond_noise=verdict_of(low, high) == "Better",
        baseline=hardest(baselines),
        compared=compared,
        through_step=through,
        since_record=compared_after(step),
    )


def ranked(status: Status, spec: RunSpec) -> Status:
    """Chooses anew each time, since a score that failed can come late."""
    scores = _scores_so_far(status, spec)
    best = _best(status, scores)
    label = best and _label(best, scores[max(scores)])
    # The last scores come after the trainer has gone, so this finding is made here.
    findings = [each for each in status.findings if each.reason != "NoBetterThanSimilarity"]
    if best and (finding := not_beaten(best.benchmark, best.step, best.baseline)):
        findings.append(finding)
    display = status.display and status.display.model_copy(update={"best": label})
    return changed(status, best=best, findings=findings, display=display)


def _label(best: Best, newest: BenchmarkResult) -> str:
    """If step 0 is the best, it shows how far the newest checkpoint is behind."""
    shown, which = (best, "") if best.step else (newest, "last ")
    if best.step and best.baseline and not best.baseline.is_beaten:
        return f"{best.step} ({best.baseline.gain:+.3f} on similarity, unproven)"
    verdict = verdict_of(shown.gain_low, shown.gain_high)
    if verdict is None or shown.gain is None:
        return str(best.step)
    return f"{best.step} ({which}{shown.gain:+.3f} {verdict.lower()})"
