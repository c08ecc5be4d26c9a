"""Adds an adapter's update to a frozen weight of 16 bits, in a way that does not lose a small one."""

import zlib

import torch

_NUMBERS_AT_ONCE = 2**24


def rounded_at_random(exact: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Rounds each number of a float32 tensor to one of its two neighbours in `dtype`, with no bias.

    The frozen weight is itself a number of `dtype`, so rounding to the nearest would give it back whenever
    the update is less than half the way to the next. Here the chance of a step is the share of the way, and
    a sum over many weights keeps the whole update. The draws follow from the tensor's `name`, so the same
    weights give the same result each time.
    """
    if dtype.itemsize >= exact.dtype.itemsize:
        return exact.to(dtype)
    generator = torch.Generator(exact.device).manual_seed(zlib.crc32(name.encode()))
    result = exact.to(dtype, memory_format=torch.contiguous_format)
    parts = (tensor.flatten().split(_NUMBERS_AT_ONCE) for tensor in (exact, result))
    for wanted, nearest in zip(*parts, strict=True):
        # Without its sign, a float's bits count upwards with its size.
        bits = nearest.view(torch.int16)
        step = (wanted.abs() - nearest.abs()).sign().to(torch.int16)
        other = (bits + step).view(dtype)
        draws = torch.rand(wanted.shape, generator=generator, dtype=wanted.dtype, device=wanted.device)
        bits += step * (draws * (other.float() - nearest).abs() < (wanted - nearest).abs())
    return result
