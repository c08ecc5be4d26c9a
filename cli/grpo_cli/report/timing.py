"""The section on where a run's time went."""

from grpo_cli.report.axes import duration, short
from grpo_cli.report.charts import colour, swatch
from grpo_cli.report.markup import Content, note, table, tag
from grpo_cli.report.runs import Run

_PHASES = ("generating", "grading", "updating", "syncing", "saving", "loading")
_LOST = "restarts and lost steps"


def seconds_by_phase(run: Run) -> dict[str, float]:
    """The log keeps only the steps that counted, so the rest of the time on the clock was lost."""
    curves = run.history.curves
    spent = {name: sum(curves[f"time/{name}"].values) for name in _PHASES if f"time/{name}" in curves}
    if spent and len(run.starts) > 1 and "timestamp" in curves:
        spent[_LOST] = curves["timestamp"].values[-1] - run.starts[0].time.timestamp() - sum(spent.values())
    return {name: seconds for name, seconds in spent.items() if seconds > 0}


def time_spent(run: Run) -> Content:
    history = run.history
    if not (spent := seconds_by_phase(run)):
        if not (pace := history.curve("step_time")):
            return None
        return note(
            f"The log does not time each phase. TRL's step_time is {duration(pace.mean())} on average."
        )
    total, places = sum(spent.values()), {name: place for place, name in enumerate((*_PHASES, _LOST))}
    parts = [
        tag("span", class_=colour(places[name]), style=f"width:{seconds / total:.2%}", title=name)
        for name, seconds in spent.items()
    ]
    rows: list[list[Content]] = [
        [
            [swatch(places[name]), name],
            duration(seconds),
            f"{seconds / total:.1%}",
            duration(seconds / history.step),
        ]
        for name, seconds in spent.items()
    ]
    rows.append([tag("b", "in all"), duration(total), "", duration(total / history.step)])
    tokens = history.curve("num_tokens").values
    return [
        tag("div", parts, class_="bar"),
        table(["Phase", "Time", "Share", "For each step"], rows),
        note(f"{short(tokens[-1] / total)} tokens a second, prompts included.") if tokens else None,
    ]
