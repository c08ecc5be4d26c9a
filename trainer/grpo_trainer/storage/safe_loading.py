"""Reads the pickles of a checkpoint as data, so that resuming runs no code that is in one."""

import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from grpo_trainer.core.errors import RunFailure

# It overrules a library that passes weights_only=False, as DeepSpeed does. torch refuses the two together.
_FORCE, _FORBID = "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
# torch's own message goes on to advise turning the check off.
_NAMED = re.compile(r"GLOBAL (\S+)")


def _deepspeed_records() -> list[Any]:
    """The classes that ZeRO saves beside its tensors. Each holds only numbers."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    def stage_named(owner: Any, name: str) -> Any:
        """Stands in for `getattr`, by which early releases of Python 3.11 pickle the member of an enum."""
        if owner is not ZeroStageEnum or name not in ZeroStageEnum.__members__:
            raise pickle.UnpicklingError("GLOBAL getattr")
        return ZeroStageEnum[name]

    return [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address, (stage_named, "builtins.getattr")]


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
