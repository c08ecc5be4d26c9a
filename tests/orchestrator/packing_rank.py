"""A rank of torchrun that packs a batch, and notes which sequences it was sent and which it trains on."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from grpo_trainer.core.episode import Turn
from grpo_trainer.core.packing import Packing
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.core.sequences import joined
from grpo_trainer.orchestrator.batching import Batcher
from grpo_trainer.runtime import messages
from grpo_trainer.runtime.ranks import Ranks
from support.runs import make_spec


def sequence(number):
    """All its tokens are its number. Every third has no advantage."""
    return joined([1], [Turn([], [], False, "", [number] * 1000, [])], [float(number % 3)])


def main(folder):
    dist.init_process_group("gloo")
    ranks, schedule, sizes, decode = Ranks(), Schedule(1, iterations=2), [], messages.decode
    messages.decode = lambda data: sizes.append(len(data)) or decode(data)
    batcher = Batcher(make_spec(), schedule, Packing(2500, True, 8, needs_all=False), ranks)
    own = {(number, 0): sequence(number) for number in range(6 * ranks.rank, 6 * ranks.rank + 6)}
    packed = batcher.pack(0, schedule.parts(0), own)
    trained = [
        [int(each.completion_ids[0]) for micro_batch in update.micro_batches for each in micro_batch.inputs]
        for update in packed.updates
    ]
    received = sum(sizes) / len(messages.encode(sequence(0)))
    Path(folder, f"{ranks.rank}.json").write_text(json.dumps([trained, received]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
