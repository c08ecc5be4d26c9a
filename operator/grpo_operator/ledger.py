"""The checkpoints in a status: which it lists, which is the best, and whose export may go."""

import math
from statistics import NormalDist

from grpo_api.contract import export_path
from grpo_api.run_spec import RunSpec
from grpo_api.series import steps_after
from grpo_api.status import MAX_EXPORTS, Best, Checkpoint, Status
from grpo_operator.status import changed


def is_benchmarked(entry: Checkpoint, spec: RunSpec) -> bool:
    return len(entry.benchmarks) >= len(spec.benchmarks)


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


def ranked(status: Status, spec: RunSpec) -> Status:
    """Takes in scores in order of step, so that the outcome does not depend on which Job was quicker."""
    best, entries = status.best, [e for e in status.checkpoints if e.step < _first_diverged_step(status)]
    if best and best.step >= _first_diverged_step(status):  # choose again, among those that can still be had
        best, entries = None, [entry for entry in entries if entry.step == 0 or entry.path or entry.commit]
    results = {entry.step: entry.result(spec.best_by) for entry in entries}
    baseline = results.get(0)
    for step, result in results.items():
        if result is None:
            break
        if result.score is None or step <= (best.through_step if best else 0):
            continue
        is_top = best is None or result.score > best.score
        is_record = is_top and (baseline is None or baseline.score is None or result.score > baseline.score)
        top_step = step if is_top or best is None else best.step
        top, compared = results[top_step] or result, best.compared + 1 if best else 1
        low = _widened(top.gain, top.gain_low, compared)
        best = Best(
            step=top_step,
            benchmark=result.name,
            score=top.score or 0.0,
            gain=top.gain,
            gain_low=low,
            gain_high=_widened(top.gain, top.gain_high, compared),
            is_beyond_noise=low is not None and low > 0,
            compared=compared,
            through_step=step,
            since_record=0 if is_record else (best.since_record if best else 0) + 1,
        )
    display = status.display and status.display.model_copy(update={"best": best and _label(best)})
    return changed(status, best=best, display=display)


def _label(best: Best) -> str:
    gain = "" if best.gain is None else f" ({best.gain:+.3f}{'' if best.is_beyond_noise else '?'})"
    return f"{best.step}{gain}"
