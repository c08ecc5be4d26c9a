"""An estimate of the most that a run holds on its volume at one time."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from grpo_api.envelope import DEFAULT_STORAGE_SIZE
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.run_spec import RunSpec
from grpo_trainer.preflight.shape import Shape, number_bytes, optimiser_bytes, quantity_bytes
from grpo_trainer.preflight.verdicts import GIB, passed, size, verdict

# The text, and the ids and labels of each stage of TRL's preparation.
_BYTES_PER_STORED_TOKEN = 40


@dataclass(frozen=True)
class Volume:
    free: int
    capacity: int

    @classmethod
    def holding(cls, folder: Path) -> Self:
        usage = shutil.disk_usage(
            next(path for path in (folder, *folder.absolute().parents) if path.exists())
        )
        return cls(usage.free, usage.total)


@dataclass(frozen=True)
class Estimate:
    """Holds the bytes that a run needs on its volume."""

    checkpoint: int
    export: int
    saves: int
    """How many are held at once. A save is whole before an older one goes."""
    other: int

    @property
    def least(self) -> int:
        return self.saves * (self.checkpoint + self.export)

    @property
    def total(self) -> int:
        return self.least + self.other


def estimate(
    spec: LanguageRunSpec, shape: Shape, saves: int, download_bytes: int, stored_tokens: int
) -> Estimate:
    width = number_bytes(spec)
    # Float32 weights and the optimiser's moments. ZeRO-2 also saves the weights that it computes with.
    per_parameter = 4 + optimiser_bytes(spec)
    if spec.training.sharding == "ZeRO2":
        per_parameter += width
    if getattr(spec.trainer_args, "sync_ref_model", False):
        per_parameter += width if spec.training.uses_deepspeed else 4
    checkpoint, export = shape.trained_parameters(spec) * per_parameter, shape.parameters * width
    if spec.training.lora:  # the export also holds the adapters
        export += shape.trained_parameters(spec) * 4
    needed = for_saves(spec, saves, checkpoint=checkpoint, export=export, download_bytes=download_bytes)
    return replace(needed, other=needed.other + stored_tokens * _BYTES_PER_STORED_TOKEN)


def for_saves(spec: RunSpec, saves: int, *, checkpoint: int, export: int, download_bytes: int) -> Estimate:
    held = min(saves, spec.checkpoints.keep + 1)
    # Older exports stay while they wait for a side Job, and so does the best.
    for_publishing = 1 if spec.hub.repo else 0
    for_benchmarks = 2 if spec.benchmarks else 0
    waiting = min(saves - held, for_publishing + for_benchmarks)
    downloads = 0 if spec.storage.model_cache_claim else download_bytes
    return Estimate(checkpoint, export, held, waiting * export + downloads)


def _check_pod_disk(spec: RunSpec, needed: Estimate) -> Check:
    """With object storage a pod holds one save while it uploads it. Its node's disk is not known here."""
    local = needed.checkpoint + needed.export + needed.other
    summary = (
        f"The run keeps about {size(needed.least)} in {spec.storage.url}. A pod needs up to {size(local)} of "
        "its node's disk, for one save and for downloads."
    )
    resources = spec.workers.resources
    limit = resources.limits.get("ephemeral-storage") if resources else None
    if limit is None or local <= quantity_bytes(str(limit)):
        return passed("disk", summary)
    fix = (
        f"Raise the limit on ephemeral-storage in spec.workers.resources to {math.ceil(local * 1.2 / GIB)}Gi."
    )
    return verdict("disk", "Warning", "VolumeTooSmall", f"{summary} {fix}")


def check_disk(spec: RunSpec, needed: Estimate, volume: Volume | None) -> Check:
    """Checks that the run fits its volume.

    With no `volume` to measure, the size that the spec asks for stands in. A provisioner may give more.
    """
    if spec.storage.url:
        return _check_pod_disk(spec, needed)
    summary = (
        f"The run needs about {size(needed.total)}: {needed.saves} x ({size(needed.checkpoint)} of "
        f"checkpoint + {size(needed.export)} of export), and {size(needed.other)} of downloads, data "
        "and older exports."
    )
    if volume is None and spec.storage.existing_claim:
        return passed("disk", f"{summary} The size of {spec.storage.existing_claim} is not known here.")
    room = volume.free if volume else quantity_bytes(spec.storage.size or DEFAULT_STORAGE_SIZE)
    summary += f" The volume has {size(room)} free." if volume else f" spec.storage.size gives {size(room)}."
    if needed.total <= room:
        return passed("disk", summary)
    wanted = f"{math.ceil(needed.total * 1.2 / GIB)}Gi"
    fix = f"Free {wanted} on it" if spec.storage.existing_claim else f"Set spec.storage.size to {wanted}"
    fix += ", or lower spec.checkpoints.keep." if needed.saves > 2 else "."
    is_sure = volume is not None and needed.least > volume.capacity
    return verdict("disk", "Error" if is_sure else "Warning", "VolumeTooSmall", f"{summary} {fix}")
