"""The parts of the page that are text and tables. Each is None where a run has nothing to show."""

from collections.abc import Sequence
from datetime import UTC, datetime

from grpo_api.findings import NOT_LEARNING, Finding
from grpo_api.gains import gain_text
from grpo_api.status import Interruption
from grpo_api.sweep import SweepStatus
from grpo_cli.display import filled_columns, hours_text
from grpo_cli.report.axes import short
from grpo_cli.report.charts import named
from grpo_cli.report.markup import Content, Html, note, table, tag
from grpo_cli.report.runs import Run
from grpo_cli.report.timing import allocated_time
from grpo_cli.sweep_display import rows_of
from grpo_trainer.health.trend import ends

_OPEN_ROWS = 12


def _badge(finding: Finding) -> Html:
    level = "bad" if finding.reason in NOT_LEARNING else "" if finding.reason == "TooEarly" else "warn"
    return tag("span", finding.reason, class_=f"badge {level}")


def summary(runs: Sequence[Run]) -> Html:
    def cells(run: Run) -> dict[str, Content]:
        history, best = run.history, run.status and run.status.winner
        reward, usage = history.curve("reward"), run.status and run.status.gpu_usage
        time = allocated_time(run)
        return {
            "Run": named(run),
            "Model": history.spec.model.label if history.spec else None,
            "Phase": run.status.phase if run.status else None,
            "Step": f"{history.step:,}" + (f" of {history.total_steps:,}" if history.total_steps else ""),
            "Reward": " → ".join(map(short, ends(reward))) if reward else None,
            "Best": f"{best.score:.3f} on {best.benchmark}, step {best.step:,}" if best else None,
            "Goodput": f"{time[0]['Kept'] / sum(time[0].values()):.0%}" if time else None,
            "GPU hours": hours_text(usage.hours) if usage else None,
            "Findings": [[_badge(finding), " "] for finding in run.findings] or "none",
        }

    return table(*filled_columns([cells(run) for run in runs]))


def leaderboard(sweep: SweepStatus) -> Html:
    return table(*rows_of(sweep))


def findings(run: Run) -> Content:
    items = [[tag("dt", _badge(each)), tag("dd", each.message)] for each in run.findings]
    failed = run.status.condition("Failed") if run.status else None
    if failed and failed.status == "True":
        items.insert(
            0,
            [
                tag("dt", tag("span", "Failed", class_="badge bad")),
                tag("dd", _cause(failed.reason, failed.message)),
            ],
        )
    return tag("dl", items) if items else note(f"No findings at step {run.history.step:,}.")


def _folded(what: str, count: int, content: Html) -> Html:
    return content if count <= _OPEN_ROWS else tag("details", tag("summary", f"All {count} {what}"), content)


def scores(run: Run) -> Content:
    rows = [
        [
            label,
            f"{step:,}",
            f"{score.score:.3f} ± {score.stderr:.3f}",
            "; ".join(filter(None, [gain_text(score), *score.comparisons])),
            score.coverage(score.problem_count),
        ]
        for label, by_step in run.history.scores.items()
        for step, score in by_step.items()
    ]
    heads = ["Benchmark", "Step", "Score", "Gain over step 0 (95% interval)", "Covers"]
    return _folded("scores", len(rows), table(heads, rows)) if rows else None


def _cause(reason: str, message: str) -> Content:
    first, _, rest = message.strip().partition("\n")
    return [
        tag("b", reason),
        f": {first}",
        tag("details", tag("summary", "More"), tag("pre", rest)) if rest else None,
    ]


def _clock(time: datetime) -> Html:
    return tag("time", f"{time.astimezone(UTC) if time.tzinfo else time:%Y-%m-%d %H:%M:%S}")


def attempts(run: Run) -> Content:
    starts = {start.attempt: start for start in run.starts}
    known = [*(start.previous for start in run.starts), run.status.last_interruption if run.status else None]
    causes: dict[int, Interruption] = {end.attempt: end for end in known if end}
    numbers = sorted(starts.keys() | causes.keys())

    def row(number: int) -> list[Content]:
        start, end = starts.get(number), causes.get(number)
        outcome = run.status.phase if run.status and run.status.is_final and number == numbers[-1] else None
        return [
            str(number),
            _clock(start.time) if start else None,
            f"{start.resumed_step or 0:,}" if start else None,
            _cause(end.reason, end.message) if end else outcome,
        ]

    heads = ["Attempt", "Started (UTC)", "From step", "End"]
    return _folded("attempts", len(numbers), table(heads, map(row, numbers))) if numbers else None
