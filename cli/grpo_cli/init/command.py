"""The command line of `grpo init`."""

import os
import re
import sys
from pathlib import Path, PurePath
from typing import Annotated, Any

import typer

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.hub import REPO
from grpo_api.run import name_like
from grpo_cli.init.manifest import Wishes, manifest
from grpo_cli.init.tasks import Columns, Task


def _text(flag: str, metavar: str, help_: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_, show_default=False)


def _is_file_name(text: str) -> bool:
    from grpo_trainer.data.files import FORMATS, format_of

    return format_of(Path(text)) in FORMATS


def _dataset(dataset: str, config: str | None, split: str | None) -> Json:
    if os.path.isfile(dataset):  # noqa: PTH113 (false for too long a name)
        if config or split:
            raise InputError(f"--config and --split are for the Hub, and {dataset} is a file. Remove them.")
        return {"path": dataset}
    if _is_file_name(dataset) or not re.fullmatch(REPO, dataset):
        raise InputError(
            f"--dataset: there is no file {dataset}. Give a data file, or a Hub id as OWNER/NAME."
        )
    return {key: value for key, value in {"name": dataset, "config": config, "split": split}.items() if value}


def _held_out(rows: str | None, dataset: Json) -> Json | None:
    if rows is None:
        return None
    if os.path.isfile(rows):  # noqa: PTH113
        if "path" in dataset and Path(rows).samefile(dataset["path"]):
            raise InputError("--held-out: this is the training file. Give rows that training never sees.")
        return {"path": rows}
    if "path" in dataset or _is_file_name(rows):
        raise InputError(f"--held-out: there is no file {rows}. Check the path.")
    return {"split": rows}


def _name_for(dataset: str) -> str:
    return name_like(PurePath(dataset).name.partition(".")[0])


def _told(columns: Columns) -> str:
    roles = {"prompt": columns.prompt, "tests" if columns.task is Task.CODE else "answer": columns.answer}
    if columns.task is Task.SFT and not columns.answer:
        roles = {"examples": columns.prompt}
    found = [f"{role} in {column!r}" for role, column in roles.items() if column]
    return ", ".join([f"Task: {columns.task}", *found]) + "."


def init(
    model: Annotated[str, _text("--model", "NAME", "A model on the Hub, or a folder.")],
    dataset: Annotated[str, _text("--dataset", "NAME_OR_FILE", "A data set on the Hub, or a data file.")],
    task: Annotated[
        Task | None, typer.Option(help="tools is maths with Python. Default: what the columns suggest.")
    ] = None,
    held_out: Annotated[
        str | None,
        _text(
            "--held-out",
            "FILE_OR_SPLIT",
            "Rows to score each export on. A split only for tools and retriever.",
        ),
    ] = None,
    gpus: Annotated[
        int, typer.Option(min=0, max=16, metavar="N", help="GPUs in all, on one node. 0 trains on the CPU.")
    ] = 0,
    name: Annotated[str | None, _text("--name", "NAME", "The run's name. Default: the data set's.")] = None,
    config: Annotated[str | None, _text("--config", "NAME", "The data set's subset on the Hub.")] = None,
    split: Annotated[str | None, _text("--split", "NAME", "Its split. Default: train.")] = None,
    prompt_column: Annotated[str | None, _text("--prompt-column", "NAME", "Default: it is found.")] = None,
    answer_column: Annotated[
        str | None, _text("--answer-column", "NAME", "Answers, tests or replies. Default: it is found.")
    ] = None,
) -> None:
    """Print a first manifest for a model and a data set. It finds the columns itself."""
    try:
        source = _dataset(dataset, config, split)
        scored = _held_out(held_out, source)

        from grpo_cli.init.columns import Finder
        from grpo_cli.init.first_rows import first_rows

        rows = first_rows(source, [each for each in (prompt_column, answer_column) if each])
    except ModuleNotFoundError as error:
        raise InputError(f"grpo init needs {error.name}: pip install 'grpo-operator[trainer]'.") from None
    columns = Finder(dataset, rows, prompt_column, answer_column).columns(task)
    if scored and columns.task is Task.SFT:
        raise InputError("--held-out: a benchmark needs a reward, and SFT has none. Remove it.")
    if scored and "split" in scored and columns.task not in (Task.TOOLS, Task.RETRIEVER):
        raise InputError(
            f"--held-out: there is no file {held_out}, and a benchmark of --task {columns.task} takes no "
            "split. Save those rows to a file."
        )
    if scored and "path" in scored:
        needed = [each for each in (columns.prompt, columns.answer) if each]
        others = first_rows(scored, needed)
        if missing := [each for each in needed if not any(each in row for row in others)]:
            raise InputError(f"--held-out: {held_out} has no column {missing[0]!r}. Use those of {dataset}.")
    text = manifest(Wishes(name or _name_for(dataset), model, source, scored, gpus, columns))
    print(_told(columns), file=sys.stderr, flush=True)
    # A manifest is UTF-8 whatever the terminal's encoding is.
    sys.stdout.buffer.write(text.encode())
