"""Lets Transformers load a model of which this rank keeps only its own rows of each matrix.

Transformers can itself read only a rank's slice of a file, but it slices before it converts. That is wrong
for a tensor that is split or joined by rows, and fails on a rank that gets no expert. So each tensor is read
and converted whole, one at a time, and cut as it is put into the model.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

_KEPT = "kept_rows"
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # otherwise threads read ahead without limit


def take_rows(parameter: torch.Tensor, place: int, shards: int) -> torch.Tensor:
    """The rows that FSDP2 gives to the rank at this place. A stand-in gives them up, and holds no copy."""
    if _KEPT in vars(parameter):
        kept: torch.Tensor = vars(parameter).pop(_KEPT)
        return kept
    each = math.ceil(len(parameter) / shards)
    return parameter.detach()[place * each : (place + 1) * each].clone(memory_format=torch.contiguous_format)


@contextmanager
def keeping_rows(place: int, shards: int, device: torch.device) -> Iterator[None]:
    """Each matrix that is loaded within this becomes a stand-in, from which `take_rows` has the real values.

    A stand-in has the matrix's shape and type, which is all that PEFT reads. It repeats the first column, so
    it is small, and Transformers can still tell whether a stored head is the same as the embedding.
    """

    def cut(module: Any, name: str, parameter: Any) -> Any:
        is_loaded = getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta
        if not is_loaded or parameter.ndim < 2 or _KEPT in vars(parameter):
            return None
        column = parameter.detach()[(slice(None), *[slice(1)] * (parameter.ndim - 1))].clone()
        stand_in = torch.nn.Parameter(column.expand_as(parameter), parameter.requires_grad)
        vars(stand_in).update(vars(parameter) | {_KEPT: take_rows(parameter, place, shards).to(device)})
        return stand_in

    before = os.environ.get(_ONE_AT_A_TIME, "0")
    os.environ[_ONE_AT_A_TIME] = "1"
    try:
        with register_module_parameter_registration_hook(cut):
            yield
    finally:
        os.environ[_ONE_AT_A_TIME] = before
