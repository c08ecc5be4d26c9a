"""Interrupts an episode whose code keeps the event loop, as a reward does that loops on the model's text."""

import asyncio
import signal
import threading
import time
from typing import NoReturn

from grpo_trainer.workflows.task_sets.protocol import BEAT_SECONDS, Beat
from grpo_trainer.workflows.task_sets.worker.link import Link


class Blocked(Exception):
    """It is raised in the code that keeps the loop."""


async def watch_loop(link: Link, limit_seconds: float) -> NoReturn:
    """Also tells the trainer, with each beat, that the loop is turning."""
    loop, main_thread = asyncio.get_running_loop(), threading.get_ident()
    beats = 0
    blocker: asyncio.Task[object] | None = None

    def interrupt(*_: object) -> None:
        if blocker and asyncio.current_task(loop) is blocker:
            raise Blocked(f"it kept the worker's event loop for {limit_seconds:g} s")

    def look() -> None:
        nonlocal blocker
        before, seconds = None, 0.0
        while True:
            time.sleep(BEAT_SECONDS)
            task = asyncio.current_task(loop)
            seconds = seconds + BEAT_SECONDS if task and (task, beats) == before else 0
            before, blocker = (task, beats), None
            if seconds >= limit_seconds:
                blocker, seconds = task, 0
                signal.pthread_kill(main_thread, signal.SIGUSR1)  # graders of maths use SIGALRM

    signal.signal(signal.SIGUSR1, interrupt)
    threading.Thread(target=look, daemon=True).start()
    while True:
        beats += 1
        link.send(Beat())
        await asyncio.sleep(BEAT_SECONDS)
