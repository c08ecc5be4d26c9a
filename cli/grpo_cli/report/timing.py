"""The section on where a run's time went."""

from collections.abc import Mapping, Sequence

from grpo_api.goodput import LABELS, Parts, estimated
from grpo_cli.display import filled_columns, hours_text
from grpo_cli.report.axes import duration, short
from grpo_cli.report.charts import colour, swatch
from grpo_cli.report.markup import Content, note, table, tag
from grpo_cli.report.runs import Run
from grpo_trainer.health.waits import Span

_PHASES = ("generating", "grading", "updating", "syncing", "saving", "loading")
_OF_TRAINER = (
    "the time in which rank 0 ran. With the run's status as run.json, it would also cover image pulls, and "
    "pods that outlasted their trainer"
)
_OF_LOG = "the time up to the last step. With no timesheet, all that lies between attempts counts as redone"


def _seconds_by_phase(run: Run) -> dict[str, float]:
    """The log keeps only the steps that stand."""
    curves = run.history.curves
    spent = {name: sum(curves[f"time/{name}"].values) for name in _PHASES if f"time/{name}" in curves}
    return {name: seconds for name, seconds in spent.items() if seconds > 0}


def allocated_time(run: Run) -> tuple[Parts, str] | None:
    """Its parts by the best account that the folder has, and what that covers."""
    if run.status and run.status.goodput:
        found = run.status.goodput.parts(), "the time in which training pods had nodes"
    elif run.timesheet:
        found = run.timesheet.parts(), _OF_TRAINER
    else:
        stamps = run.history.curve("timestamp").values
        whole = stamps[-1] - run.starts[0].time.timestamp() if stamps and len(run.starts) > 1 else 0
        if not (spent := _seconds_by_phase(run)):
            return None
        found = estimated(spent, whole), _OF_LOG
    return found if sum(found[0].values()) else None


def time_spent(run: Run) -> Content:
    return [part for part in (_goodput(run), _phases(run), _waits(run), _gpu_hours(run)) if part]


def _bar(seconds: Mapping[str, float], order: Sequence[str]) -> Content:
    total = sum(seconds.values())
    parts = [
        tag("span", class_=colour(order.index(name)), style=f"width:{spent / total:.2%}", title=name)
        for name, spent in seconds.items()
        if spent
    ]
    return tag("div", parts, class_="bar")


def _goodput(run: Run) -> Content:
    if (found := allocated_time(run)) is None:
        return None
    parts, covered = found
    total, named = sum(parts.values()), {LABELS[part]: seconds for part, seconds in parts.items()}
    rows: list[list[Content]] = [
        [[swatch(place), name], duration(seconds), f"{seconds / total:.1%}"]
        for place, (name, seconds) in enumerate(named.items())
    ]
    return [
        _bar(named, list(named)),
        table(["Went into", "Time", "Share"], [*rows, [tag("b", "in all"), duration(total), ""]]),
        note(f"Goodput is {parts['Kept'] / total:.1%} of {covered}."),
    ]


def _waits(run: Run) -> Content:
    waits = run.history.waits
    if not (waits and waits.overall and (recent := waits.recent())):
        return None
    spans = {"All batches": waits.overall}
    if recent.batches < waits.overall.batches:
        spans[f"The last {recent.batches}"] = recent

    def cells(name: str, span: Span) -> dict[str, Content]:
        samplers, oldest, mean = span.sampler_share, span.staleness, span.mean_staleness
        return {
            "Over": name,
            "Trainer waits": f"{span.trainer_share:.0%}",
            "For late groups": f"{span.share_of(span.late):.0%}" if span.late else None,
            "Samplers wait": None if samplers is None else f"{samplers:.0%}",
            "Most staleness, in steps": None if oldest is None else short(oldest),
            "Mean staleness": None if mean is None else f"{mean:.1f}",
        }

    return [
        table(*filled_columns([cells(name, span) for name, span in spans.items()])),
        note("Waits are shares of the time, without each attempt's first batch."),
    ]


def _gpu_hours(run: Run) -> Content:
    spec = run.history.spec
    if run.status and (usage := run.status.gpu_usage):
        return note(f"{hours_text(usage.hours)} GPU hours, with start-up, lost work and benchmarks.")
    if run.status is None and spec and spec.total_gpus:
        return note(
            "GPU hours are in the run's status. To show them, save it in this folder: "
            f"kubectl get {spec.kind.lower()} NAME -o json > run.json"
        )
    return None


def _phases(run: Run) -> Content:
    history = run.history
    if not (spent := _seconds_by_phase(run)):
        if not (pace := history.curve("step_time")):
            return None
        return note(
            f"The log does not time each phase. TRL's step_time is {duration(pace.mean())} on average."
        )
    total = sum(spent.values())
    rows: list[list[Content]] = [
        [
            [swatch(_PHASES.index(name)), name],
            duration(seconds),
            f"{seconds / total:.1%}",
            duration(seconds / history.step),
        ]
        for name, seconds in spent.items()
    ]
    rows.append([tag("b", "in all"), duration(total), "", duration(total / history.step)])
    tokens = history.curve("num_tokens").values
    return [
        _bar(spent, _PHASES),
        table(["Phase of the kept steps", "Time", "Share", "For each step"], rows),
        note(f"{short(tokens[-1] / total)} tokens a second, prompts included.") if tokens else None,
    ]
