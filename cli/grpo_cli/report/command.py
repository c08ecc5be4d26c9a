"""The command line of `grpo report`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from grpo_api.errors import InputError
from grpo_cli.stored_runs import readable


def report(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN", help="Folders of runs or sweeps, URLs of runs, or trainer_state.json files."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Chart one run or several on an HTML page. It has their findings, scores and completions too."""
    from grpo_cli.report.page import page
    from grpo_cli.report.runs import read_runs, read_sweeps

    # `-o a.json b.json`, with the page's name forgotten, must not cost a log.
    if output.suffix in (".json", ".jsonl"):
        raise InputError(f"{output}: the report is an HTML page. Give --output a name such as report.html.")
    with ExitStack() as stack:
        sources = [stack.enter_context(readable(path)) for path in paths]
        html = page(read_runs(sources), read_sweeps(sources))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(html, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{output}: cannot be written: {error.strerror}. Give another --output.") from None
    print(f"Wrote {output}")
