"""Reads the start of a data set. Of one on the Hub, it downloads no more."""

from itertools import islice
from pathlib import Path

from grpo_api.base import Json
from grpo_api.errors import InputError, Outage
from grpo_cli.init.columns import USUAL
from grpo_trainer.data.cells import Row, without_nan
from grpo_trainer.data.rows import hides_outage, read_file
from grpo_trainer.hub.outages import hub_outages

_ROWS = 50


def _from_hub(dataset: Json) -> list[Row]:
    import datasets

    name = dataset["name"]
    try:
        with hub_outages(f"the data set {name}"):
            split = dataset.get("split", "train")
            rows = datasets.load_dataset(name, dataset.get("config"), split=split, streaming=True)
            return [Row(without_nan(row)) for row in islice(rows, _ROWS)]
    except (ConnectionError, FileNotFoundError, ValueError) as error:
        if isinstance(error, ConnectionError) or hides_outage(error):
            raise Outage(f"The Hub did not deliver the data set {name}. Try again later.") from None
        raise InputError(
            f"--dataset: {name} is no file here, and cannot be loaded from the Hub: {error} Check it, "
            "--config and --split. Private data needs HF_TOKEN."
        ) from None


def first_rows(dataset: Json, named: list[str]) -> list[Row]:
    """`named` are the columns that the user has named."""
    if "path" in dataset:
        rows = read_file(Path(dataset["path"]), [*named, *USUAL])
        found = [rows[index] for index in range(min(len(rows), _ROWS))]
    else:
        found = _from_hub(dataset)
    if not found:
        raise InputError(f"{dataset.get('path') or dataset['name']} has no rows. Check it.")
    return found
