"""Reads the pickles of a checkpoint as data, so that resuming runs no code that is in one."""

import io
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from grpo_trainer.core.errors import RunFailure

# It overrules a library that passes weights_only=False, as DeepSpeed does. torch refuses the two together.
_FORCE, _FORBID = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
# torch's own message goes on to advise turning the check off.
_NAMED = re.compile(r"GLOBAL (\S+)")
_SHARE_FILE = re.compile(r"\w+\.distcp")


def _member_of(kind: type[Enum]) -> Callable[[Any, str], Any]:
    """Stands in for `getattr`, by which early releases of Python 3.11 pickle the member of an enum."""

    def member(owner: Any, name: str) -> Any:
        if owner is not kind or name not in kind.__members__:
            raise pickle.UnpicklingError("GLOBAL getattr")
        return kind[name]

    return member


def _deepspeed_records() -> list[Any]:
    """The classes that ZeRO saves beside its tensors. Each holds only numbers."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    stage_named = _member_of(ZeroStageEnum)
    return [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address, (stage_named, "builtins.getattr")]


_INDEX_RECORDS: list[Any] = [
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.TensorStorageMetadata,
    metadata.TensorProperties,
    metadata.ChunkStorageMetadata,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
    torch.Size,
]
_INDEX_NAMES = {
    **{f"{record.__module__}.{record.__name__}": record for record in _INDEX_RECORDS},
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    "torch.serialization._get_layout": lambda _: torch.strided,
    "builtins.getattr": _member_of(metadata._MEM_FORMAT_ENCODING),
}


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _INDEX_NAMES:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return _INDEX_NAMES[f"{module}.{name}"]


def read_index(file: Path) -> metadata.Metadata:
    """The `.metadata` of a distributed checkpoint, which PyTorch would unpickle with no restriction.

    It must list tensors alone, in files of its own folder. Call it within `data_only`.
    """
    data = file.read_bytes()
    try:
        index: metadata.Metadata = _IndexReader(io.BytesIO(data)).load()
        is_plain = all(
            isinstance(each, metadata.TensorStorageMetadata) for each in index.state_dict_metadata.values()
        ) and all(
            _SHARE_FILE.fullmatch(place.relative_path) and not place.transform_descriptors
            for place in index.storage_data.values()
        )
    except pickle.UnpicklingError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise pickle.UnpicklingError from error
    if not is_plain:
        raise pickle.UnpicklingError
    return index


@contextmanager
def data_only(checkpoint: Path | str, *, is_sharded: bool = False) -> Iterator[None]:
    """Within it, `torch.load` builds tensors and plain data alone. Outside it, users' code is free."""
    before = {name: os.environ.pop(name) for name in (_FORCE, _FORBID) if name in os.environ}
    os.environ[_FORCE] = "1"
    try:
        with torch.serialization.safe_globals(_deepspeed_records() if is_sharded else []):
            yield
    except pickle.UnpicklingError as error:
        named = _NAMED.search(str(error))
        what = f"would call {named[1][:200]}" if named else "is damaged, or holds more than data"
        raise RunFailure(
            "UnsafeCheckpoint",
            f"A file in {checkpoint} {what}, so it was not loaded. Find out who has written to the volume, "
            "and go on from another checkpoint with spec.resumeFrom.",
        ) from None
    finally:
        del os.environ[_FORCE]
        os.environ.update(before)
