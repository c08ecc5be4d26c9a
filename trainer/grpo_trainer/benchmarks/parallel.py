"""Shares GPUs among copies of a model, and the requests among those copies."""

import contextlib
import math
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.sampling.local import Steps

# vLLM pads the vocabulary to a multiple of this before it divides it.
_VOCABULARY_PADDING = 64
_SHUTDOWN_SECONDS = 30
_PAUSE_SECONDS = 0.01

StartSteps = Callable[[], AbstractContextManager[Steps]]
_Order = tuple[str, Request | None]
"""A key and its request. With no request, the completion under that key is aborted."""


class CopyFailed(Exception):
    """The process of one copy ended before its work did."""


def tensor_parallel_size(config: Any, gpus: int) -> int:
    """Gives the most GPUs that can share one copy: that is the likeliest to fit, whatever their memory."""
    heads = config.num_attention_heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    vocabulary = math.ceil(config.vocab_size / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    widths = [getattr(config, name, None) for name in ("intermediate_size", "moe_intermediate_size")]
    divided = [heads, vocabulary, *(width for width in widths if isinstance(width, int))]
    return max(
        size
        for size in range(1, max(gpus, 1) + 1)
        if all(number % size == 0 for number in divided)
        and (cached_heads % size == 0 or size % cached_heads == 0)
    )


def device_groups(devices: Sequence[str], size: int) -> list[str]:
    """Gives a value of CUDA_VISIBLE_DEVICES for each copy. Devices that fill no group stay idle."""
    return [",".join(devices[start : start + size]) for start in range(0, len(devices) - size + 1, size)]


class _Copies:
    """Passes requests on to copies, which step by themselves.

    Each request has its own seed, so any copy may take it. Those of a group go to one, which has their prompt
    in its cache.
    """

    def __init__(self, processes: dict[Connection, BaseProcess]) -> None:
        self._processes, self._pipes = processes, list(processes)
        self._unfinished: dict[str, Connection] = {}

    def add(self, key: str, request: Request) -> None:
        self._unfinished[key] = self._pipes[request.group % len(self._pipes)]
        self._send(self._unfinished[key], (key, request))

    def abort(self, key: str) -> None:
        if pipe := self._unfinished.pop(key, None):
            self._send(pipe, (key, None))

    def step(self) -> list[tuple[str, Rollout]]:
        ready = wait(self._pipes, _PAUSE_SECONDS)
        ended = [each for pipe in self._pipes if pipe in ready for each in self._receive(pipe)]
        return [(key, rollout) for key, rollout in ended if self._unfinished.pop(key, None)]

    def _send(self, pipe: Connection, order: _Order) -> None:
        with contextlib.suppress(ConnectionError):  # the next step finds out why the copy has gone
            pipe.send(order)

    def _receive(self, pipe: Connection) -> list[tuple[str, Rollout]]:
        try:
            message = pipe.recv()
        except (EOFError, ConnectionError):
            self._processes[pipe].join(_SHUTDOWN_SECONDS)
            message = f"Its process ended with status {self._processes[pipe].exitcode}."
        if isinstance(message, str):
            raise CopyFailed(f"A copy of the model failed. {message}")
        return list(message)


@contextlib.contextmanager
def started_copies(start: StartSteps, groups: Sequence[str]) -> Iterator[Steps]:
    """Runs `start` in a process for each group of devices, and makes them look like one engine."""
    context = multiprocessing.get_context("spawn")
    processes: dict[Connection, BaseProcess] = {}
    try:
        for devices in groups:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(start, devices, theirs))
            process.start()
            processes[ours] = process
            theirs.close()
        yield _Copies(processes)
    finally:
        for pipe in processes:
            pipe.close()
        for started in processes.values():
            started.join(_SHUTDOWN_SECONDS)
            started.kill()


def _serve(start: StartSteps, devices: str, pipe: Connection) -> None:
    """Runs one copy until the pipe closes. It sends lists of ended completions, or the text of a failure."""
    os.environ["CUDA_VISIBLE_DEVICES"] = devices
    signal.signal(signal.SIGTERM, _exit_once)
    orders = queue.SimpleQueue[_Order]()
    threading.Thread(target=_read_orders, args=(pipe, orders), daemon=True).start()
    try:
        with start() as steps:
            _follow_orders(steps, orders, pipe)
    except Exception:
        with contextlib.suppress(OSError):
            pipe.send(traceback.format_exc())


def _exit_once(*_: object) -> None:
    """Exits by an exception, so that the engine gets to stop its own workers and free the GPUs."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(1)


def _read_orders(pipe: Connection, orders: queue.SimpleQueue[_Order]) -> None:
    """Keeps the pipe empty, so that the parent never waits. Ends the copy if the parent closes it or dies."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            orders.put(pipe.recv())
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _follow_orders(steps: Steps, orders: queue.SimpleQueue[_Order], pipe: Connection) -> None:
    unfinished: set[str] = set()
    while True:
        while not unfinished or not orders.empty():
            key, request = orders.get()
            if request:
                steps.add(key, request)
                unfinished.add(key)
            elif key in unfinished:
                steps.abort(key)
                unfinished.remove(key)
        if ended := list(steps.step()):
            unfinished.difference_update(key for key, _ in ended)
            pipe.send(ended)
