"""The `grpo` command. Exit status: 0 done, 1 the run failed, 2 bad input, 3 a service is down."""

import sys
from typing import Annotated

import typer

from grpo_api import VERSION
from grpo_api.errors import InputError, Outage
from grpo_api.redaction import redact_stream
from grpo_cli.check import render, validate
from grpo_cli.doctor import doctor
from grpo_cli.evaluate import evaluate
from grpo_cli.fetch import fetch
from grpo_cli.gpu_check.command import check_gpu
from grpo_cli.importing.command import import_
from grpo_cli.init.command import init
from grpo_cli.logs import logs
from grpo_cli.preflight import preflight
from grpo_cli.report.command import report
from grpo_cli.run import run
from grpo_cli.schema import schema
from grpo_cli.score import score
from grpo_cli.status import status
from grpo_cli.traces import traces

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (init, validate, preflight, run, status, logs, traces, doctor, report, score, fetch, render):
    app.command()(command)
app.command()(schema)
app.command("check-gpu")(check_gpu)
app.command("eval")(evaluate)
app.command("import")(import_)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reinforcement learning for language models, on Kubernetes or on this machine."""


def main() -> None:
    redact_stream(sys.stderr)
    try:
        app()
    except (InputError, Outage) as error:
        print(error, file=sys.stderr)
        sys.exit(3 if isinstance(error, Outage) else 2)
