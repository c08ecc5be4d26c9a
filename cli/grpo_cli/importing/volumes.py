"""Sizes a run's volume from the name of its model."""

import math
import re

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.run_spec import RunSpec
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.notes import Topic

_BILLIONS = re.compile(r"(?<![a-z\d.])(?:(\d{1,3})x)?(\d{1,4}(?:\.\d+)?)b(?![a-z\d])", re.IGNORECASE)
_DEFAULT_STORAGE_GIB = 100
# Bytes for each parameter, and the margin for names that round down: Qwen's 7B has 7.6.
_EXPORT_BYTES, _CHECKPOINT_BYTES, _MARGIN = 2, 12, 1.25


def size_volumes(draft: Draft, spec: RunSpec) -> None:
    """Our default volume holds a small model only."""
    assert isinstance(spec, LanguageRunSpec)
    sizes = _BILLIONS.findall((spec.model.name or "").rstrip("/").rpartition("/")[2])
    billions = _MARGIN * max((int(experts or 1) * float(size) for experts, size in sizes), default=0)
    save = _EXPORT_BYTES + (0 if spec.training.lora else _CHECKPOINT_BYTES)
    disk = 50 * math.ceil(billions * (_EXPORT_BYTES + save * (spec.checkpoints.keep + 1)) / 50)
    is_chosen = any(path.startswith(("storage.size", "storage.existing")) for path in draft.options.fields)
    if disk > _DEFAULT_STORAGE_GIB and not is_chosen:
        draft.put("storage.size", f"{disk}Gi")
        draft.note(Topic.ASSUMED, (), "spec.storage.size is estimated from the size in the model's name")
