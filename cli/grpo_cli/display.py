"""Shows a run's status in a terminal. Text from a run is never read as markup or as control codes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from grpo_api.status import BenchmarkResult, Progress, Status
from grpo_operator.status import Event

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 48
_TABLE_ROWS = 12
_COLOURS = {"Running": "cyan", "Succeeded": "green", "Failed": "red"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub("", text)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def sparkline(values: Sequence[float]) -> str:
    size = -(-len(values) // _CURVE_WIDTH)
    means = [sum(part) / len(part) for i in range(0, len(values), size) if (part := values[i : i + size])]
    low, span = min(means), max(means) - min(means)
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1)) if span else 0] for mean in means)


def _reward_parts(progress: Progress) -> str:
    parts = [
        f"{name.split('/')[1]} {value:.2f}"
        for name, value in progress.metrics.items()
        if name.startswith("rewards/")
    ]
    return f" ({', '.join(parts)})" if len(parts) > 1 else ""


def _progress_rows(table: Table, status: Status, progress: Progress, rewards: Sequence[float]) -> None:
    if progress.total_steps and status.display:
        eta = f", {status.display.eta} left" if status.display.eta else ""
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            _text(f"{status.display.step}{eta}"), ProgressBar(progress.total_steps, progress.step, width=30)
        )
        table.add_row("Step", bar)
    if progress.reward is not None:
        table.add_row("Reward", _text(f"{progress.reward:.3f}{_reward_parts(progress)}"))
    if len(rewards) > 1:
        ends = max(1, len(rewards) // 4)
        first, last = sum(rewards[:ends]) / ends, sum(rewards[-ends:]) / ends
        table.add_row("Curve", _text(f"{first:.2f} {sparkline(rewards)} {last:.2f}"))
    if progress.prompts is not None:
        table.add_row("Prompts", _text(f"{progress.prompts} used, {progress.dropped_prompts} dropped"))
    if progress.waiting:
        table.add_row("Waiting", _text(progress.waiting, "yellow"))


def _score(result: BenchmarkResult | None) -> str:
    if result is None or result.score is None:
        return "failed" if result else ""
    return f"{result.score:.3f} ± {result.stderr:.3f}"


def results(status: Status) -> list[RenderableType]:
    """The table of scores and revisions, and whether training helped."""
    entries = [entry for entry in status.checkpoints if entry.benchmarks or entry.revision]
    if not entries:
        return []
    best = status.best
    shown = [e for e in entries if e in entries[-_TABLE_ROWS:] or e.step in (0, best.step if best else 0)]
    labels = list(dict.fromkeys(result.name for entry in entries for result in entry.benchmarks))
    has_revisions = any(entry.revision for entry in entries)
    table = Table(box=None, pad_edge=False)
    for header in ("Step", *labels, *["Revision"] * has_revisions):
        table.add_column(_text(header))
    for entry in shown:
        cells = [str(entry.step), *(_score(entry.result(label)) for label in labels)]
        table.add_row(*map(_text, [*cells, *[entry.revision or ""] * has_revisions]))
    if best is None:
        return ["", table]
    verdict = f"Best on {best.benchmark}: step {best.step}."
    if best.gain is not None:
        interval = f"{best.gain_low:+.3f} to {best.gain_high:+.3f}"
        verdict += (
            f" Gain over step 0: {best.gain:+.3f} (95% interval {interval}), "
            f"{'beyond noise' if best.is_beyond_noise else 'not shown to be beyond noise'}."
        )
    return ["", table, "", _text(verdict, "green" if best.is_beyond_noise else "yellow")]


def overview(
    name: str, status: Status, rewards: Sequence[float] = (), folder: Path | None = None
) -> RenderableType:
    """`folder` is that of a run on this machine."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    running, progress = status.condition("Running"), status.progress
    doing = f", {progress.activity}" if progress and status.phase == "Running" else ""
    table.add_row(_text(name), _text(status.phase + doing, _COLOURS.get(status.phase, "yellow")))
    if running and status.phase not in ("Running", "Succeeded", "Finishing"):
        table.add_row(_text(running.reason), _text(running.message))
    if progress:
        _progress_rows(table, status, progress, rewards)
    if status.attempt and status.attempt.number > 1 and (last := status.last_interruption):
        table.add_row(
            "Attempt", _text(f"{status.attempt.number}; attempt {last.attempt} ended: {last.reason}")
        )
    if folder is None and status.storage:
        table.add_row("Files", _text(f"{status.storage.folder} on claim {status.storage.claim_name}"))
    for finding in status.findings:
        if finding.reason != "TooEarly":
            table.add_row(_text(finding.reason), _text(finding.message, "yellow"))
    for type_, good in (("Stalled", "False"), ("Published", "True"), ("Benchmarked", "True")):
        if (condition := status.condition(type_)) and condition.status != good:
            table.add_row(_text(condition.reason), _text(condition.message))
    for path in [entry.path for entry in status.checkpoints if entry.path][-1:]:
        table.add_row("Model", _text(str((folder or Path()) / path)))
    if release := status.release:
        tag = f"; the best is tagged {release.best_tag}" if release.best_tag else ""
        table.add_row("Hub", _text(f"{release.repo} at {release.revision}{tag}"))
    return Group(table, *results(status))


class LiveView:
    """Redraws in a terminal. Anywhere else, such as in a log, it prints a line for each step."""

    def __init__(
        self, console: Console, name: str, folder: Path | None, rewards: Sequence[float] = ()
    ) -> None:
        self._console, self._name, self._folder = console, name, folder
        self._rewards = list(rewards)
        self._step: int | None = None
        self._live = (
            Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, status: Status) -> None:
        progress = status.progress
        if progress and progress.step != self._step:
            if self._step is not None and progress.reward is not None and status.display:
                self._rewards.append(progress.reward)
                if self._live is None:
                    eta = f", {status.display.eta} left" if status.display.eta else ""
                    reward = f"{progress.reward:.3f}{_reward_parts(progress)}"
                    self._say(f"Step {status.display.step}: reward {reward}{eta}")
            self._step = progress.step
        if self._live:
            self._live.update(overview(self._name, status, self._rewards, self._folder), refresh=True)

    def tell(self, event: Event) -> None:
        if event.is_warning or event.reason in ("Saved", "Scored", "Published", "StoppedEarly"):
            self._say(f"{event.reason}: {event.message}" if event.is_warning else event.message)

    def _say(self, line: str) -> None:
        self._console.print(_text(line), soft_wrap=True)
