"""Work whose right result is known exactly. None of it draws a random number.

As a program, this is one rank of a small group that adds up its numbers, and exits 0 if the sum is right.
"""

import json
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from grpo_trainer.core.errors import NodeCheckFailed

# Enough for a GPU's tensor cores and for every channel of NCCL. A CPU gets a part of each.
_SIDE, _WORDS, _SUMMED = 1024, 2**22, 2**20
_CPU_DIVISOR = 16


def _size(on_gpu: int, device: torch.device) -> int:
    return on_gpu if device.type == "cuda" else on_gpu // _CPU_DIVISOR


def try_device(device: torch.device, dtype: torch.dtype) -> None:
    """Copies a pattern there and back, and multiplies matrices in the type that training uses."""
    words = torch.arange(_size(_WORDS, device), dtype=torch.int64) * 0x1E3779B97F4A7C15
    if not torch.equal(words.to(device, copy=True).bitwise_not_().cpu(), ~words):
        raise NodeCheckFailed(f"{device} gives back other bytes than it was sent.")
    # With -1, 0 and 1 on the left and two ones in each column on the right, no type has to round.
    side = _size(_SIDE, device)
    left = (words[: side * side].remainder(3) - 1).reshape(side, side)
    right = torch.eye(side) + torch.eye(side).roll(1, 1)
    product = left.to(device, dtype) @ right.to(device, dtype)
    if not torch.equal(product.float().cpu(), (left + left.roll(1, 1)).float()):
        raise NodeCheckFailed(f"{device} multiplies matrices wrongly.")


def try_sum(device: torch.device) -> None:
    """Every rank of the default group calls this."""
    rank, size = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(_size(_SUMMED, device), dtype=torch.int32).remainder(251) + 1
    weights = [1 + each % 7 for each in range(size)]
    summed = (pattern * weights[rank]).to(device, torch.float32)
    dist.all_reduce(summed)
    if not torch.equal(summed.cpu(), (pattern * sum(weights)).float()):
        raise NodeCheckFailed("the sum is wrong.")


def main() -> None:
    order = json.loads(sys.argv[1])
    device, patience = torch.device(order["device"]), timedelta(seconds=order["seconds"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    host, port = order["address"]
    store = dist.TCPStore(host, port, is_master=False, timeout=patience)  # type: ignore[attr-defined]
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(order["name"], store),  # type: ignore[attr-defined]
        rank=order["rank"],
        world_size=order["size"],
        timeout=patience,
    )
    try_sum(device)
    dist.barrier()
    os._exit(0)  # an orderly exit can hang where the sum did not


if __name__ == "__main__":
    main()
