"""A checkpoint's files of where each source stands, with its memory of prompts and the tasks left over."""

from pathlib import Path

from pydantic import TypeAdapter

from grpo_trainer.orchestrator.task_order import Bookmark, Place, Task, TaskOrder

_FILE, _BACKLOG_FILE = "sources.json", "backlog.json"
_PLACES, _TASKS = TypeAdapter(list[Place]), TypeAdapter(list[Task])


def save(bookmark: Bookmark, checkpoint: Path) -> None:
    (checkpoint / _FILE).write_bytes(_PLACES.dump_json(bookmark.places))
    if bookmark.backlog:
        (checkpoint / _BACKLOG_FILE).write_bytes(_TASKS.dump_json(bookmark.backlog))


def restore(order: TaskOrder, checkpoint: Path, *, batches: int) -> None:
    """`batches` have been trained on. In format 1 there is no file, and the place follows from them."""
    if (checkpoint / _FILE).exists():
        order.places = _PLACES.validate_json((checkpoint / _FILE).read_bytes())
    else:
        order.skip(batches)
    if (checkpoint / _BACKLOG_FILE).exists():
        order.backlog = _TASKS.validate_json((checkpoint / _BACKLOG_FILE).read_bytes())
