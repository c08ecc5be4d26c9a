"""`grpo fetch`: a trained model, from a run's folder in object storage."""

from pathlib import Path
from typing import Annotated

import typer

from grpo_api.errors import InputError
from grpo_cli.stored_runs import open_run


def fetch(
    url: Annotated[str, typer.Argument(metavar="URL", help="The run's status.storage.url.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder for the model.")],
    step: Annotated[int | None, typer.Option(metavar="N", help="The export. Default: the last.")] = None,
) -> None:
    """Download an export of a run from object storage."""
    if folder.exists():
        raise InputError(f"{folder} exists. Name a new folder.")
    store = open_run(url, folder)
    steps = sorted(store.index().exports)
    if not steps:
        raise InputError(f"{url}: the run has no export yet. Look again after its first save.")
    if step is not None and step not in steps:
        raise InputError(f"--step {step}: the run has exports of steps {', '.join(map(str, steps))}.")
    try:
        store.fetch_export(step or steps[-1], folder.absolute())
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}. Name another folder.") from None
    print(f"{folder} has step {step or steps[-1]}.")
