"""Shares GPUs among copies of a model, and the requests among those copies."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from grpo_trainer.benchmarks.engine import Engine, Reply, Request, Setup

# vLLM pads the vocabulary to a multiple of this before it divides it.
_VOCABULARY_PADDING = 64
_SHUTDOWN_SECONDS = 30


class CopyFailed(Exception):
    """The process of one copy ended before its work did."""


def tensor_parallel_size(config: Any, gpus: int) -> int:
    """The most GPUs that can share one copy: that is the likeliest to fit, whatever their memory."""
    heads = config.num_attention_heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    vocabulary = -(-config.vocab_size // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    divided = [heads, vocabulary, *(width for width in widths if isinstance(width, int))]
    return max(
        size
        for size in range(1, max(gpus, 1) + 1)
        if all(number % size == 0 for number in divided)
        and (cached_heads % size == 0 or size % cached_heads == 0)
    )


def device_groups(devices: Sequence[str], size: int) -> list[str]:
    """A value of CUDA_VISIBLE_DEVICES for each copy. Devices that fill no group stay idle."""
    return [",".join(devices[start : start + size]) for start in range(0, len(devices) - size + 1, size)]


def generate_with_copies(
    engine: Engine, setup: Setup, requests: Sequence[Request], groups: Sequence[str]
) -> Generator[Reply, None, None]:
    """Copies are processes that share nothing. Each request has its own seed, so any copy may take it."""
    context = multiprocessing.get_context("spawn")
    processes = {}
    try:
        for index, devices in enumerate(groups[: len(requests)]):
            ours, theirs = context.Pipe()
            share = requests[index :: len(groups)]
            process = context.Process(target=_serve, args=(engine, setup, share, devices, theirs))
            process.start()
            processes[ours] = process
            theirs.close()
        busy = list(processes)
        while busy:
            ready = wait(busy)
            for pipe in [pipe for pipe in busy if pipe in ready]:
                try:
                    message = pipe.recv()
                except (EOFError, ConnectionError):
                    processes[pipe].join(_SHUTDOWN_SECONDS)
                    message = f"Its process ended with status {processes[pipe].exitcode}."
                if isinstance(message, str):
                    raise CopyFailed(f"A copy of the model failed. {message}")
                if message is None:
                    busy.remove(pipe)
                else:
                    yield message
    finally:
        for pipe in processes:
            pipe.close()
        for process in processes.values():
            process.join(_SHUTDOWN_SECONDS)
            process.kill()


def _serve(engine: Engine, setup: Setup, requests: Sequence[Request], devices: str, pipe: Connection) -> None:
    """Sends each reply and then None, or the text of a failure."""
    os.environ["CUDA_VISIBLE_DEVICES"] = devices
    # As an exception, so that the engine gets to stop its own workers and free the GPUs.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_end_with, args=(pipe,), daemon=True).start()
    try:
        with contextlib.closing(engine(setup, requests)) as replies:
            for reply in replies:
                pipe.send(reply)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pipe.send(None)
    except Exception:
        with contextlib.suppress(OSError):
            pipe.send(traceback.format_exc())


def _end_with(pipe: Connection) -> None:
    """The parent never writes, so the pipe stirs only when the parent closes it or dies."""
    wait([pipe])
    os.kill(os.getpid(), signal.SIGTERM)
