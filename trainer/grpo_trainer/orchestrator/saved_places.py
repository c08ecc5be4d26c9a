"""A checkpoint's file of where each source stands, with its memory of prompts."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from grpo_trainer.orchestrator.task_order import Place, TaskOrder

_FILE = "sources.json"
_PLACES = TypeAdapter(list[Place])


def save(places: Sequence[Place], checkpoint: Path) -> None:
    (checkpoint / _FILE).write_bytes(_PLACES.dump_json(list(places)))


def restore(order: TaskOrder, checkpoint: Path, *, batches: int) -> None:
    """`batches` have been trained on. In format 1 there is no file, and the place follows from them."""
    if (checkpoint / _FILE).exists():
        order.places = _PLACES.validate_json((checkpoint / _FILE).read_bytes())
    else:
        order.skip(batches)
