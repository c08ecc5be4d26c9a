"""Starts the worker, and says so if its Python lacks a `verifiers` that it can work with."""

import asyncio
import contextlib
import ctypes
import logging
import os
import signal
import sys
from importlib.metadata import PackageNotFoundError, version

from grpo_trainer.workflows.task_sets.protocol import Failure, Load
from grpo_trainer.workflows.task_sets.worker.link import Link

_SERIES = "0.4."
_PR_SET_PDEATHSIG = 1


def _unusable_library() -> Failure | None:
    try:
        found = version("verifiers")
    except PackageNotFoundError:
        found = "none"
    if found.startswith(_SERIES):
        return None
    return Failure(
        f"spec.workflow.taskset.python: {sys.executable} needs verifiers {_SERIES}x, and has {found}. "
        "Install images/verifiers-requirements.txt there."
    )


def main() -> None:
    if sys.platform == "linux":  # also where code that hangs in C keeps the end of the pipe from being seen
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    logging.basicConfig(format="%(levelname)s %(message)s")
    link = Link()
    load = link.receive()
    assert isinstance(load, Load)
    if failure := _unusable_library():
        link.send(failure)
        return
    from grpo_trainer.workflows.task_sets.worker.serving import serve

    loop = asyncio.new_event_loop()
    serving = loop.create_task(serve(link, load))
    while not serving.done():
        with contextlib.suppress(SystemExit):  # it stops the loop, and must end only its episode
            loop.run_until_complete(serving)
    serving.result()
    os._exit(0)  # a thread of the task set's would keep it waiting
