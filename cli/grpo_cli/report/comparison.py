"""Sets the outcomes of several runs beside the settings in which they differ."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from statistics import fmean

from grpo_cli.report.axes import short
from grpo_cli.report.charts import named
from grpo_cli.report.markup import Content, Html, note, tag, verbatim
from grpo_cli.report.runs import Run
from grpo_cli.report.settings import NOT_SET, differences
from grpo_trainer.health.history import LENGTH

_MEANS = {"reward": "Latest reward", LENGTH: "Tokens in a completion", "kl": "KL", "entropy": "Entropy"}
_WINDOW = 10
_SHORT_VALUE = 80
_DECIDES_REWARD = re.compile(r"(rewards|dataset|mixture|environment|workflow|tools)\b")

Line = tuple[Content, Sequence[Content]]
"""A heading, and a cell for each run."""


def _mean_until(run: Run, key: str, step: int) -> str | None:
    curve = run.history.curves.get(key)
    end = bisect_right(curve.steps, step) if curve else 0
    return short(fmean(curve.values[max(0, end - _WINDOW) : end])) if curve and end else None


def _last_score(run: Run, label: str) -> Content:
    if not (scores := run.history.scores.get(label)):
        return None
    step = max(scores)
    return [f"{scores[step].score:.3f} ± {scores[step].stderr:.3f}", note(f"at step {step:,}")]


def _outcomes(runs: Sequence[Run]) -> Iterator[Line]:
    yield "Steps", [f"{run.history.step:,}" for run in runs]
    for label in dict.fromkeys(label for run in runs for label in run.history.scores):
        yield f"Score on {label}", [_last_score(run, label) for run in runs]
    # A run that is further on would look better for that alone.
    if len(reached := {run.history.step for run in runs} - {0}) > 1:
        yield f"Reward at step {min(reached):,}", [_mean_until(run, "reward", min(reached)) for run in runs]
    for key, title in _MEANS.items():
        yield title, [_mean_until(run, key, run.history.step) for run in runs]
    # The loss of RL says nothing of how well it goes.
    yield (
        "Loss",
        [
            None if "reward" in run.history.curves else _mean_until(run, "loss", run.history.step)
            for run in runs
        ],
    )


def _value(text: str | None) -> Content:
    if text is None or text == NOT_SET:
        return tag("span", text or "not recorded", class_="note")
    if len(text) > _SHORT_VALUE:
        return tag("details", tag("summary", f"{text[:_SHORT_VALUE]}…"), verbatim(text))
    return tag("code", text)


def _field(path: str) -> Html:
    """A narrow column breaks it after a dot."""
    return tag("code", [[part, tag("wbr")] for part in re.split(r"(?<=\.)", path)])


def _table(runs: Sequence[Run], settings: Sequence[Line], outcomes: Sequence[Line]) -> Html:
    """The longer side runs down the page: a sweep has many runs, and two recipes many differences."""
    parts = {title: lines for title, lines in (("Settings", settings), ("Outcomes", outcomes)) if lines}

    def row(head: Content, cells: Sequence[Content]) -> Html:
        return tag("tr", tag("th", head, scope="row"), (tag("td", cell) for cell in cells))

    if len(runs) > max(len(settings), 4):
        lines = [*settings, *outcomes]
        titles = [tag("th", title, colspan=len(own), class_="part") for title, own in parts.items()]
        heads = [tag("th", head, scope="col") for head, _ in lines]
        top = [tag("tr", tag("td"), titles), tag("tr", tag("td"), heads)]
        body = [row(named(run), [cells[at] for _, cells in lines]) for at, run in enumerate(runs)]
    else:
        top = [tag("tr", tag("td"), (tag("th", named(run), scope="col") for run in runs))]
        body = []
        for title, own in parts.items():
            body.append(tag("tr", tag("th", title, colspan=len(runs) + 1, class_="part")))
            body += [row(head, cells) for head, cells in own]
    return tag("div", tag("table", tag("thead", top), tag("tbody", body)), class_="scroll")


def comparison(runs: Sequence[Run]) -> Content:
    specs = [run.history.spec for run in runs]
    differing = differences(specs)
    settings = [(_field(path), list(map(_value, values))) for path, values in differing.items()]
    outcomes = [(head, cells) for head, cells in _outcomes(runs) if any(cells)]
    if sum(spec is not None for spec in specs) < 2:
        remarks = ["Settings are not compared, since fewer than two of the runs have recorded theirs."]
    else:
        remarks = ["Only settings that differ are listed." if differing else "No recorded setting differs."]
    remarks.append(
        f"A score is the last one, ± 1 standard error. A metric is the mean of its last {_WINDOW} values."
    )
    is_unlike = any(map(_DECIDES_REWARD.match, differing))
    warning = "The runs differ in their tasks or rewards, so compare their scores rather than their rewards."
    return [
        note(" ".join(remarks)),
        tag("p", warning, class_="note warn") if is_unlike else None,
        _table(runs, settings, outcomes),
    ]
