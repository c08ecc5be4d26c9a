"""Shows a sweep's leaderboard in a terminal."""

from rich.console import Console, Group, RenderableType
from rich.table import Table

from grpo_api.sweep import Entry, SweepStatus
from grpo_cli.display import COLOURS, Screen, event_line, filled_columns, plain
from grpo_operator.status import Event


def cells(entry: Entry, ranked_by: str | None) -> dict[str, str]:
    """By heading."""
    has_score = entry.score is not None
    return {
        "Run": entry.run,
        "Phase": entry.phase + (f": {entry.reason}" if entry.reason else ""),
        "Step": "" if entry.step is None else str(entry.step),
        f"Best {ranked_by}": f"{entry.score:.3f} ± {entry.stderr or 0:.3f}" if has_score else "",
        "Problems": str(entry.problem_count or ""),
        "At step": str(entry.best_step) if has_score else "",
        "Reward": "" if entry.reward is None else f"{entry.reward:.3f}",
        "Mean reward": "" if entry.mean_reward is None or has_score else f"{entry.mean_reward:.3f}",
        "Not ranked": entry.unranked or "",
        "Revision": entry.revision or "",
        "Changes": entry.changes,
    }


def rows_of(status: SweepStatus) -> tuple[list[str], list[list[str]]]:
    return filled_columns([cells(entry, status.ranked_by) for entry in status.leaderboard])


def leaderboard(name: str, status: SweepStatus) -> RenderableType:
    heads, rows = rows_of(status)
    table, running = Table(box=None, pad_edge=False), status.condition("Running")
    for head in heads:
        table.add_column(plain(head), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    title = plain(
        f"{name}: {status.phase}. {running.message if running else ''}", COLOURS.get(status.phase, "")
    )
    return Group(title, table)


class SweepView(Screen):
    def __init__(self, console: Console, name: str) -> None:
        super().__init__(console)
        self._name = name

    def show(self, status: SweepStatus) -> None:
        if self._live:
            self._live.update(leaderboard(self._name, status), refresh=True)

    def tell(self, run: str, event: Event) -> None:
        if not run and event.reason.startswith("Run"):
            self._say(event.message)
        elif line := event_line(event):
            self._say(f"{run or self._name}: {line}")
