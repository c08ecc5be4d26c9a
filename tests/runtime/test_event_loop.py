"""The event loop behind callers that are not async."""

import asyncio
import contextlib
import signal
import threading

from grpo_trainer.runtime.event_loop import BackgroundLoop


def test_waiting_thread_handles_a_signal_that_another_thread_has_caught():
    handled = threading.Event()

    async def catch_and_wait():
        await asyncio.sleep(0.1)  # until the main thread waits
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return await asyncio.to_thread(handled.wait, 20)

    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        with contextlib.closing(BackgroundLoop()) as loop:
            assert loop.wait(catch_and_wait())
    finally:
        signal.signal(signal.SIGUSR1, before)
