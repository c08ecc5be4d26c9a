"""The one object that says which attempt owns a run's folder, and which checkpoints and exports are whole.

A save's files go to names that hold their attempt's number, so no attempt writes over another's. They count
from the moment that the index names them. It changes only by conditional writes, so it is the commit and the
fence in one.
"""

import re
from collections.abc import Callable, Collection
from typing import Self

from pydantic import Field, ValidationError

from grpo_api.base import Document
from grpo_api.contract import step_folder
from grpo_api.formats import STORE_INDEX
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.objects.bucket import Bucket, Version
from grpo_trainer.storage.objects.errors import Conflict

NAME = "index.json"
_SAVED = re.compile(r"(checkpoints|exports)/step-(\d+)/attempt-(\d+)(?=/)")


def place(shelf: str, step: int, attempt: int) -> str:
    """Where an attempt keeps a step, below `checkpoints` or `exports`."""
    return f"{shelf}/{step_folder(step)}/attempt-{attempt}"


class Export(Document):
    attempt: int
    sizes: dict[str, int]


class Index(Document):
    format_version: int = STORE_INDEX.version
    attempt: int = 0
    checkpoints: dict[int, int] = Field({})
    """The attempt that has saved each step."""
    exports: dict[int, Export] = Field({})
    exported: list[int] = Field([])
    """Every step that was ever exported."""
    damaged: list[str] = Field([])
    """The places of checkpoints that are set aside."""

    def with_save(self, step: int, export: Export | None) -> Self:
        saved = self.model_copy(update={"checkpoints": self.checkpoints | {step: self.attempt}})
        # After a damaged checkpoint, steps are trained again whose exports may already be on the Hub.
        if export is None or step <= max(self.exported, default=0):
            return saved
        added = {"exports": self.exports | {step: export}, "exported": [*self.exported, step]}
        return saved.model_copy(update=added)

    def with_checkpoints(self, kept: Collection[int]) -> Self:
        found = {step: attempt for step, attempt in self.checkpoints.items() if step in kept}
        return self.model_copy(update={"checkpoints": found})

    def without_exports(self, through: int, spared: Collection[int]) -> Self:
        found = {step: each for step, each in self.exports.items() if step > through or step in spared}
        return self.model_copy(update={"exports": found})

    def with_damaged(self, step: int) -> Self:
        if step not in self.checkpoints:
            return self
        damaged = [*self.damaged, place("checkpoints", step, self.checkpoints[step])]
        return self.with_checkpoints(self.checkpoints.keys() - {step}).model_copy(update={"damaged": damaged})

    def leftovers(self, names: Collection[str]) -> list[str]:
        """Those of the objects that this index does not name, and that no later one can."""
        named = {
            *(place("checkpoints", step, attempt) for step, attempt in self.checkpoints.items()),
            *(place("exports", step, each.attempt) for step, each in self.exports.items()),
            *self.damaged,
        }
        own_steps = [step for step, attempt in self.checkpoints.items() if attempt == self.attempt]
        newest = (self.attempt, max(own_steps, default=0))
        return [
            name
            for name in names
            if (found := _SAVED.match(name))
            and found[0] not in named
            and (int(found[3]), int(found[2])) <= newest
        ]


def read(bucket: Bucket) -> tuple[Index, Version | None]:
    """An empty index, with no version, until the first attempt has started."""
    if (found := bucket.read(NAME)) is None:
        return Index(), None
    STORE_INDEX.check(found[0], f"{bucket.url}/{NAME}")
    try:
        return Index.model_validate_json(found[0]), found[1]
    except ValidationError:
        raise lost(bucket, "cannot be read") from None


def lost(bucket: Bucket, how: str) -> RunFailure:
    message = f"{bucket.url}/{NAME} {how}, and it says which saves are whole. Restore it, or start a new run."
    return RunFailure("CheckpointDamaged", message)


def change(bucket: Bucket, edit: Callable[[Index], Index]) -> Index:
    """`edit` must change nothing when given its own result: a write can succeed and its answer be lost."""
    while True:
        old, version = read(bucket)
        if (new := edit(old)) == old:
            return old
        try:
            bucket.write(NAME, new.model_dump_json().encode(), replaces=version)
        except Conflict:
            continue
        return new
