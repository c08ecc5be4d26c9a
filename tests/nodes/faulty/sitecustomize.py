"""With this on its PYTHONPATH, a process and its children have the broken hardware that FAULT names.

In a whole run, FAULTS_OF_RANK_1 names one for each attempt.
"""

import itertools
import os
import signal
import time


def install(fault):
    import torch
    import torch.distributed as dist

    all_reduce, matmul, linear = dist.all_reduce, torch.Tensor.__matmul__, torch.nn.Linear.forward
    steps, step = itertools.count(1), torch.optim.lr_scheduler.LRScheduler.step

    def over_a_bad_link(tensor, *arguments, **options):
        if dist.get_world_size() > 1:
            tensor[-1] += 1
            time.sleep(3600 if fault == "hangs" else 0)
        return all_reduce(tensor, *arguments, **options)

    def throttled(layer, inputs):
        time.sleep(0.01)
        return linear(layer, inputs)

    def until_a_segfault(scheduler):
        if next(steps) == 10:
            signal.raise_signal(signal.SIGSEGV)
        step(scheduler)

    owner, name, broken = {
        "corrupts": (dist, "all_reduce", over_a_bad_link),
        "hangs": (dist, "all_reduce", over_a_bad_link),
        "miscounts": (torch.Tensor, "__matmul__", lambda left, right: matmul(left, right).flip(0)),
        "device hangs": (torch.Tensor, "__matmul__", lambda left, right: time.sleep(3600)),
        "no memory": (torch.Tensor, "__matmul__", lambda left, right: bytearray(2**62)),
        "throttled": (torch.nn.Linear, "forward", throttled),
        "segfaults": (torch.optim.lr_scheduler.LRScheduler, "step", until_a_segfault),
    }[fault]
    setattr(owner, name, broken)


if "FAULT" in os.environ:
    install(os.environ["FAULT"])
elif "FAULTS_OF_RANK_1" in os.environ and os.environ.get("RANK") == "1":
    install(os.environ["FAULTS_OF_RANK_1"].split(",")[int(os.environ["GRPO_ATTEMPT"]) - 1])
