"""Charts as inline SVG, whose size does not grow with the run."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from grpo_api.benchmarks import Score
from grpo_cli.report.axes import Axis, short, step_axis, value_axis
from grpo_cli.report.markup import Content, Html, tag
from grpo_cli.report.runs import Run

_WIDTH, _HEIGHT = 380, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 356, 8, 178
_MAX_BINS = 300
_SMOOTH_FROM = 40
_COLOURS = 8
_MAX_RESTART_MARKS = 50


def colour(place: int) -> str:
    """The classes of a run. When the colours run out, lines are dashed."""
    return f"c{place % _COLOURS}" + (" dashed" if place // _COLOURS % 2 else "")


def swatch(place: int) -> Html:
    return tag("span", class_=f"swatch {colour(place)}")


def named(run: Run) -> Html:
    return tag("span", swatch(run.place), tag("bdi", run.name), class_="run")


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    is_share: bool = False
    may_be_log: bool = False


@dataclass(frozen=True)
class _Bin:
    step: float
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class _Frame:
    steps: Axis
    values: Axis

    def x(self, step: float) -> float:
        return _LEFT + self.steps.share(step) * (_RIGHT - _LEFT)

    def y(self, value: float) -> float:
        return _BOTTOM - self.values.share(value) * (_BOTTOM - _TOP)

    def points(self, pairs: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(step):.1f},{self.y(value):.1f}" for step, value in pairs)

    def figure(self, title: str, remark: str, description: str, marks: Content) -> Html:
        grid = [
            (
                tag("path", d=f"M{_LEFT} {self.y(tick):.1f}H{_RIGHT}", class_="grid"),
                tag("text", label, x=_LEFT - 6, y=self.y(tick) + 4, text_anchor="end"),
            )
            for tick, label in self.values.ticks.items()
        ]
        steps = [
            tag("text", label, x=self.x(tick), y=_BOTTOM + 17, text_anchor="middle")
            for tick, label in self.steps.ticks.items()
        ]
        box, label = f"0 0 {_WIDTH} {_HEIGHT}", f"{title}, by step. {description}"
        drawing = tag("svg", grid, steps, marks, viewBox=box, role="img", aria_label=label)
        return tag("figure", tag("figcaption", title, " ", tag("span", remark)), drawing)


def _bins(steps: Sequence[int], values: Sequence[float]) -> list[_Bin]:
    size = math.ceil(len(values) / _MAX_BINS)
    parts = ((steps[i : i + size], values[i : i + size]) for i in range(0, len(values), size))
    return [_Bin((at[0] + at[-1]) / 2, min(part), fmean(part), max(part)) for at, part in parts]


def _line(frame: _Frame, bins: Sequence[_Bin], run: Run) -> Html:
    reach = 0 if len(bins) < _SMOOTH_FROM else min(len(bins) // 20, 8)
    means = [
        (b.step, fmean(n.mean for n in bins[max(0, i - reach) : i + reach + 1])) for i, b in enumerate(bins)
    ]
    outline = [*((each.step, each.high) for each in bins), *((each.step, each.low) for each in bins[::-1])]
    return tag(
        "g",
        tag("title", run.name),
        tag("polygon", points=frame.points(outline), class_="range") if reach else None,
        tag("polyline", points=frame.points(means), class_="mean"),
        [tag("circle", cx=frame.x(step), cy=frame.y(mean), r=2.5) for step, mean in means if len(means) < 8],
        class_=colour(run.place),
    )


def _events(frame: _Frame, run: Run) -> Iterator[Html]:
    for finding in run.findings:
        if finding.reason == "Diverged" and finding.since_step is not None:
            left = min(frame.x(finding.since_step), _RIGHT - 2)
            hint = tag("title", f"Diverged from step {finding.since_step}")
            yield tag("rect", hint, x=left, y=_TOP, width=_RIGHT - left, height=_BOTTOM - _TOP, class_="bad")
    for start in run.starts[-_MAX_RESTART_MARKS:]:
        if start.resumed_step and start.resumed_step <= frame.steps.high:
            hint = tag("title", f"Attempt {start.attempt} resumed from step {start.resumed_step}")
            yield tag(
                "path", hint, d=f"M{frame.x(start.resumed_step):.1f} {_TOP}V{_BOTTOM}", class_="restart"
            )


def curve_chart(metric: Metric, runs: Sequence[Run]) -> Html | None:
    curves = [(run, run.history.curves[metric.key]) for run in runs if metric.key in run.history.curves]
    if not curves:
        return None
    positive = (
        [value for _, curve in curves for value in curve.values if value > 0] if metric.may_be_log else []
    )
    is_log = bool(positive) and max(positive) > 50 * median(positive)
    lines = []
    for run, curve in curves:
        if not is_log:
            lines.append((run, _bins(curve.steps, curve.values)))
        elif kept := [pair for pair in zip(curve.steps, curve.values, strict=True) if pair[1] > 0]:
            lines.append((run, _bins([step for step, _ in kept], [math.log10(value) for _, value in kept])))
    low = min(each.low for _, bins in lines for each in bins)
    high = max(each.high for _, bins in lines for each in bins)
    frame = _Frame(
        step_axis(max(run.history.step for run, _ in curves)),
        value_axis(low, high, is_log=is_log, is_share=metric.is_share),
    )
    ends = " ".join(f"{run.name}: {short(c.values[0])} to {short(c.values[-1])}." for run, c in curves)
    marks = [_events(frame, runs[0]) if len(runs) == 1 else None, [_line(frame, b, run) for run, b in lines]]
    return frame.figure(metric.title, "log scale, without zeros" if is_log else "", ends, marks)


def score_chart(label: str, runs: Sequence[Run]) -> Html:
    scored = [(run, run.history.scores[label]) for run in runs if label in run.history.scores]
    every = [score for _, scores in scored for score in scores.values()]
    frame = _Frame(
        step_axis(max(max(run.history.step, *scores) for run, scores in scored)),
        value_axis(min(s.score - s.stderr for s in every), max(s.score + s.stderr for s in every)),
    )

    def series(run: Run, scores: Mapping[int, Score], shift: float) -> Html:
        points = frame.points((step, score.score) for step, score in scores.items())
        marks = [tag("polyline", points=points, class_="link")]
        cap = 3 if len(scores) <= 40 else 1
        for step, score in scores.items():
            x, top, bottom = (
                frame.x(step),
                frame.y(score.score + score.stderr),
                frame.y(score.score - score.stderr),
            )
            bar = f"M{x - cap:.1f} {top:.1f}h{2 * cap}h-{cap}V{bottom:.1f}h-{cap}h{2 * cap}"
            hint = tag("title", f"{run.name}, step {step}: {score.score:.3f} ± {score.stderr:.3f}")
            marks += [
                tag("path", d=bar, class_="link"),
                tag("circle", hint, cx=x, cy=frame.y(score.score), r=cap),
            ]
        return tag("g", marks, class_=colour(run.place), transform=f"translate({shift:.1f})")

    # Runs are scored at the same steps, so their bars are moved apart.
    gap = min(4, 12 / len(scored))
    marks = [series(run, scores, gap * (i - (len(scored) - 1) / 2)) for i, (run, scores) in enumerate(scored)]
    return frame.figure(label, "± 1 standard error", "The table below has the values.", marks)
