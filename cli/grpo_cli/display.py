"""Shows a run's status in a terminal. Text from a run is never read as markup or as control codes."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from grpo_api.findings import OF_SPEED
from grpo_api.gains import gain_text
from grpo_api.goodput import LABELS, Goodput
from grpo_api.status import Checkpoint, GpuUsage, Progress, Status
from grpo_operator.status import Event, duration
from grpo_trainer.health.loading import folder_history

T = TypeVar("T")

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 48
_TABLE_ROWS = 12
COLOURS = {"Running": "cyan", "Succeeded": "green", "Failed": "red"}
_GOOD_CONDITIONS = {"Stalled": "False", "SlowRank": "False", "Published": "True", "Benchmarked": "True"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub("", text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def filled_columns(rows: Sequence[Mapping[str, T]]) -> tuple[list[str], list[list[T]]]:
    """The headings under which any row has a value, and each row's cells under those."""
    heads = [head for head in (rows[0] if rows else ()) if any(row[head] for row in rows)]
    return heads, [[row[head] for head in heads] for row in rows]


def logged_rewards(folder: Path) -> list[float]:
    return list(folder_history(folder, None).curve("reward").values)


def sparkline(values: Sequence[float]) -> str:
    size = -(-len(values) // _CURVE_WIDTH)
    means = [sum(part) / len(part) for i in range(0, len(values), size) if (part := values[i : i + size])]
    low, span = min(means), max(means) - min(means)
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1)) if span else 0] for mean in means)


def _reward_parts(progress: Progress) -> str:
    """The reward of each source of a mixture, or else the value of each reward."""
    prefix = "sources/" if any(name.startswith("sources/") for name in progress.metrics) else "rewards/"
    parts = [
        f"{name.split('/')[1]} {value:.2f}"
        for name, value in progress.metrics.items()
        if name.startswith(prefix)
    ]
    return f" ({', '.join(parts)})" if len(parts) > 1 else ""


def hours_text(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.2f}"


def _usage_text(usage: GpuUsage, *, is_local: bool) -> str:
    # The folder of a `grpo run` that was killed says for ever that it holds its GPUs.
    hours = usage.hours if is_local else usage.hours_at(datetime.now(UTC))
    return hours_text(hours) + (f", with {usage.gpus} in use" if usage.gpus else "")


def _goodput_text(goodput: Goodput) -> str:
    whole = goodput.allocated_seconds
    rest = [
        f"{LABELS[part]} {spent / whole:.1%}" for part, spent in goodput.parts().items() if part != "Kept"
    ]
    return f"{goodput.kept_seconds / whole:.1%} of {duration(round(whole))}; {', '.join(rest)}"


def _wait_rows(table: Table, progress: Progress) -> None:
    shares = {"trainer": progress.trainer_wait_share, "samplers": progress.sampler_wait_share}
    if known := [f"{side} {share:.0%}" for side, share in shares.items() if share is not None]:
        table.add_row("Waits", plain(", ".join(known)))
    if progress.staleness is not None:
        mean = "" if progress.mean_staleness is None else f", {progress.mean_staleness:.1f} on average"
        unit = "step" if progress.staleness == 1 else "steps"
        table.add_row("Staleness", plain(f"at most {progress.staleness:g} {unit}{mean}"))


def _progress_rows(table: Table, status: Status, progress: Progress, rewards: Sequence[float]) -> None:
    if progress.total_steps and status.display:
        eta = f", {status.display.eta} left" if status.display.eta else ""
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            plain(f"{status.display.step}{eta}"), ProgressBar(progress.total_steps, progress.step, width=30)
        )
        table.add_row("Step", bar)
    if progress.reward is not None:
        table.add_row("Reward", plain(f"{progress.reward:.3f}{_reward_parts(progress)}"))
    elif status.display and status.display.loss:
        table.add_row("Loss", plain(status.display.loss))
    if len(rewards) > 1:
        ends = max(1, len(rewards) // 4)
        first, last = sum(rewards[:ends]) / ends, sum(rewards[-ends:]) / ends
        table.add_row("Curve", plain(f"{first:.2f} {sparkline(rewards)} {last:.2f}"))
    if progress.prompts is not None:
        table.add_row("Prompts", plain(f"{progress.prompts} used, {progress.dropped_prompts} dropped"))
    _wait_rows(table, progress)
    if progress.waiting:
        table.add_row("Waiting", plain(progress.waiting, "yellow"))


def _score(entry: Checkpoint, label: str) -> str:
    if (result := entry.result(label)) is None:
        return ""
    gain = gain_text(result)
    return "\n".join([result.text, *[f"gain {gain}"] * bool(gain), *result.comparisons])


def results(status: Status) -> list[RenderableType]:
    """The table of scores and revisions, and whether training helped."""
    entries = [entry for entry in status.checkpoints if entry.benchmarks or entry.revision]
    if not entries:
        return []
    best = status.winner
    shown = [e for e in entries if e in entries[-_TABLE_ROWS:] or e.step in (0, best.step if best else 0)]
    labels = list(dict.fromkeys(result.name for entry in entries for result in entry.benchmarks))
    has_revisions = any(entry.revision for entry in entries)
    table = Table(box=None, pad_edge=False)
    for header in ("Step", *labels, *["Revision"] * has_revisions):
        table.add_column(plain(header), overflow="fold")
    for entry in shown:
        cells = [str(entry.step), *(_score(entry, label) for label in labels)]
        table.add_row(*map(plain, [*cells, *[entry.revision or ""] * has_revisions]))
    if best is None:
        return ["", table]
    return ["", table, "", plain(best.text, "green" if best.is_proven else "yellow")]


def overview(
    name: str, status: Status, rewards: Sequence[float] = (), folder: Path | None = None
) -> RenderableType:
    """`folder` is that of a run on this machine."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    running, progress = status.condition("Running"), status.progress
    doing = f", {progress.activity}" if progress and status.phase == "Running" else ""
    table.add_row(plain(name), plain(status.phase + doing, COLOURS.get(status.phase, "yellow")))
    if running and status.phase not in ("Running", "Succeeded", "Finishing"):
        table.add_row(plain(running.reason), plain(running.message))
    if progress:
        _progress_rows(table, status, progress, rewards)
    goodput = status.goodput if folder else status.goodput_at(datetime.now(UTC))
    if goodput and goodput.allocated_seconds:
        table.add_row("Goodput", plain(_goodput_text(goodput)))
    if status.gpu_usage:
        table.add_row("GPU hours", plain(_usage_text(status.gpu_usage, is_local=folder is not None)))
    if status.attempt and status.attempt.number > 1 and (last := status.last_interruption):
        table.add_row(
            "Attempt", plain(f"{status.attempt.number}; attempt {last.attempt} ended: {last.reason}")
        )
    if bad := [f"{node.name} ({node.state}: {node.reason})" for node in status.bad_nodes or ()]:
        table.add_row("Bad nodes", plain(", ".join(bad), "yellow"))
    if status.pool and (pool := status.condition("PoolReady")):
        table.add_row("Pool", plain(pool.message, "" if pool.status == "True" else "yellow"))
    if folder is None and status.storage:
        on_claim = f"{status.storage.folder} on claim {status.storage.claim_name}"
        table.add_row("Files", plain(status.storage.url or on_claim))
    for check in status.preflight.checks if status.preflight else ():
        if not (running and check.message in running.message):
            table.add_row(plain(check.reason), plain(check.message, "yellow"))
    for finding in status.findings:
        if finding.reason != "TooEarly":
            table.add_row(plain(finding.reason), plain(finding.message, "yellow"))
    for type_, good in _GOOD_CONDITIONS.items():
        if (condition := status.condition(type_)) and condition.status != good:
            table.add_row(plain(condition.reason), plain(condition.message))
    for path in [entry.path for entry in status.checkpoints if entry.path][-1:]:
        url = status.storage and status.storage.url
        table.add_row("Model", plain(f"grpo fetch {url} DIR" if url else str((folder or Path()) / path)))
    if release := status.release:
        tag = f"; the best is tagged {release.best_tag}" if release.best_tag else ""
        table.add_row("Hub", plain(f"{release.repo} at {release.revision}{tag}"))
    return Group(table, *results(status))


class Screen:
    """Redraws in a terminal. Anywhere else, such as in a log, there are only the lines that it says."""

    def __init__(self, console: Console) -> None:
        self._console = console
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

    def _say(self, line: str) -> None:
        self._console.print(plain(line), soft_wrap=True)


def event_line(event: Event) -> str | None:
    """None for an event that is not worth a line."""
    if event.is_warning or event.reason in OF_SPEED:
        return f"{event.reason}: {event.message}"
    return event.message if event.reason in ("Saved", "Scored", "Published", "StoppedEarly") else None


class LiveView(Screen):
    def __init__(
        self, console: Console, name: str, folder: Path | None, rewards: Sequence[float] = ()
    ) -> None:
        super().__init__(console)
        self._name, self._folder, self._rewards = name, folder, list(rewards)
        self._step: int | None = None

    def show(self, status: Status) -> None:
        progress, display = status.progress, status.display
        if progress and progress.step != self._step:
            if self._step is not None and display:
                figure = display.loss and f"loss {display.loss}"
                if progress.reward is not None:
                    self._rewards.append(progress.reward)
                    figure = f"reward {progress.reward:.3f}{_reward_parts(progress)}"
                if figure and self._live is None:
                    self._say(
                        f"Step {display.step}: {figure}" + (f", {display.eta} left" if display.eta else "")
                    )
            self._step = progress.step
        if self._live:
            self._live.update(overview(self._name, status, self._rewards, self._folder), refresh=True)

    def tell(self, event: Event) -> None:
        if line := event_line(event):
            self._say(line)
