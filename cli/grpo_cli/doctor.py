"""`grpo doctor`: whether a run learns, and what to try if it does not."""

import json
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from grpo_api.findings import NOT_LEARNING
from grpo_cli.stored_runs import readable


def doctor(
    path: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A run's folder or URL, a trainer_state.json or a folder with one, or a log of metrics.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as one line of JSON.")] = False,
) -> None:
    """Say whether a run learns, and what to try. Exits 0 whatever it finds."""
    from grpo_trainer.health import diagnose, load_history

    with readable(path) as source:
        history = load_history(source)
    findings = diagnose(history)
    if as_json:
        print(json.dumps({"findings": [finding.to_json() for finding in findings]}))
        return
    table = Table.grid(padding=(1, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        colour = "red" if finding.reason in NOT_LEARNING else "yellow"
        table.add_row(Text(finding.reason, style=f"bold {colour}"), Text(finding.message))
    total = f" of {history.total_steps}" if history.total_steps else ""
    count = {0: "no findings", 1: "1 finding"}.get(len(findings), f"{len(findings)} findings")
    print(f"Step {history.step}{total}: {count}.")
    if not history.has_steps:
        print("The log names no steps, so each of its rows counts as one.")
    # Sampling from broken weights can crash a run before it has logged enough for a finding.
    if (stretch := history.stability.stretch) and not history.stability.divergence():
        print(f"At step {stretch.last_step}, {stretch.evidence}. If the run crashed there, it has diverged.")
    if findings:
        Console(highlight=False).print("", table)
