"""Puts the page together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from types import MappingProxyType

from grpo_api import VERSION
from grpo_api.sweep import SweepStatus
from grpo_cli.report import sections
from grpo_cli.report.charts import Metric, curve_chart, named, score_chart
from grpo_cli.report.comparison import comparison
from grpo_cli.report.groups import completions
from grpo_cli.report.markup import Content, Html, note, tag
from grpo_cli.report.runs import Run
from grpo_cli.report.timing import time_spent
from grpo_trainer.health.history import CUT_OFF, EQUAL_GROUPS, LENGTH, LOGP_GAP
from grpo_trainer.health.waits import MEAN_STALENESS, SAMPLERS_WAIT, SERVERS, STALENESS, TRAINER_WAITS

# A second guard, behind the escaping: the browser runs no script and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_METRICS = (
    Metric("reward_std", "Spread of rewards"),
    Metric(EQUAL_GROUPS, "Groups with equal rewards", is_share=True),
    Metric(LENGTH, "Tokens in a completion"),
    Metric(CUT_OFF, "Completions cut off", is_share=True),
    Metric("loss", "Loss"),
    Metric("mean_token_accuracy", "Tokens predicted right", is_share=True),
    Metric("grad_norm", "Gradient norm", may_be_log=True),
    Metric("kl", "KL from the reference", may_be_log=True),
    Metric("entropy", "Entropy"),
    Metric("learning_rate", "Learning rate"),
    Metric("q_value", "Q value of the picks"),
    Metric("alpha", "Temperature"),
    Metric("transitions_per_second", "Transitions a second"),
    Metric(LOGP_GAP, "Log-probability gap to vLLM", may_be_log=True),
)
_OF_WAITS = (
    Metric(TRAINER_WAITS, "Time in which the trainer waits", is_share=True),
    Metric(SAMPLERS_WAIT, "Time in which the samplers wait", is_share=True),
    Metric(SERVERS, "Servers"),
    Metric(STALENESS, "Staleness of the oldest token, in steps"),
    Metric(MEAN_STALENESS, "Mean staleness, in steps"),
)


def _each(runs: Sequence[Run], part: Callable[[Run], Content]) -> list[Content]:
    def heading(run: Run) -> Html | None:
        return tag("h3", named(run)) if len(runs) > 1 else None

    return [[heading(run), content] for run in runs if (content := part(run))]


def _legend(runs: Sequence[Run]) -> Html | None:
    return tag("p", map(named, runs), class_="legend") if len(runs) > 1 else None


def _charts(runs: Sequence[Run]) -> list[Html]:
    names = dict.fromkeys(name for run in runs for name in run.history.rewards)
    rewards = [
        Metric("reward", "Reward"),
        *(Metric(f"rewards/{name}/mean", f"Reward: {name}") for name in names),
    ]
    return [chart for metric in (*rewards, *_METRICS) if (chart := curve_chart(metric, runs))]


def _sources(runs: Sequence[Run]) -> Content:
    by_name: dict[str, list[Run]] = {}
    for run in runs:
        for source, history in run.history.sources:
            by_name.setdefault(source.name, []).append(replace(run, history=history))
    parts = [
        [tag("h3", name), tag("div", charts, class_="charts")]
        for name, own in by_name.items()
        if (charts := _charts(own))
    ]
    return [_legend(runs), parts] if parts else None


def _curves(runs: Sequence[Run]) -> Content:
    charts = _charts(runs)
    if not charts:
        return None
    text = (
        "By step. Where there are many, the line is a moving mean, and the logged values are faint behind it."
    )
    if len(runs) == 1 and any(start.resumed_step for start in runs[0].starts):
        text += " A dotted line marks a resume."
    if len(runs) == 1 and any(finding.reason == "Diverged" for finding in runs[0].findings):
        text += " The steps since the run diverged are shaded."
    return [note(text), _legend(runs), tag("div", charts, class_="charts")]


def _scores(runs: Sequence[Run]) -> Content:
    labels = dict.fromkeys(label for run in runs for label in run.history.scores)
    charts = tag("div", [score_chart(label, runs) for label in labels], class_="charts")
    return [_legend(runs), charts, _each(runs, sections.scores)] if labels else None


def _time(runs: Sequence[Run]) -> Content:
    charts = [chart for metric in _OF_WAITS if (chart := curve_chart(metric, runs))]
    drawn = [_legend(runs), tag("div", charts, class_="charts")] if charts else []
    return [*_each(runs, time_spent), *drawn]


def _completions(runs: Sequence[Run]) -> Content:
    text = "Groups whose rewards differ are picked first, since the model learns from those."
    has_groups = any(group.size > 1 for run in runs for step in run.samples.values() for group in step)
    return [note(text), _each(runs, completions)] if has_groups else _each(runs, completions)


def page(runs: Sequence[Run], sweeps: Mapping[str, SweepStatus] = MappingProxyType({})) -> str:
    title = ", ".join(sweeps) or (runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    boards = [sections.leaderboard(sweep) for sweep in sweeps.values()]
    parts: dict[str, Content] = {
        **({"Leaderboard": boards} if boards else {}),
        **({"Comparison": comparison(runs)} if len(runs) > 1 else {}),
        "Findings": _each(runs, sections.findings),
        "Curves": _curves(runs),
        **({"Sources": sources} if (sources := _sources(runs)) else {}),
        "Scores": _scores(runs),
        "Time": _time(runs),
        "Attempts": _each(runs, sections.attempts),
        "Completions": _completions(runs),
    }
    shown = {name: content for name, content in parts.items() if content}
    missing = ", ".join(name.lower() for name in parts if name not in shown)
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"{title} · GRPO report"),
        tag("style", Html(files("grpo_cli.report").joinpath("style.css").read_text(encoding="utf-8"))),
    ]
    body = [
        tag("h1", title),
        tag("nav", [tag("a", name, href=f"#{name.lower()}") for name in shown]),
        sections.summary(runs),
        [tag("section", tag("h2", name), content, id=name.lower()) for name, content in shown.items()],
        tag("footer", note(f"{f'Not recorded: {missing}. ' if missing else ''}Made by grpo {VERSION}.")),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"
