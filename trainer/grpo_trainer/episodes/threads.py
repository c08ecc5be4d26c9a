"""Plays an episode in a thread of its own, so that one which hangs or blocks holds up no other."""

import ctypes
import threading
from collections.abc import Callable

from grpo_trainer.core.episode import Verdict
from grpo_trainer.episodes.errors import error_verdict
from grpo_trainer.episodes.play import Job, LiveEpisode
from grpo_trainer.runtime.playing_now import EPISODE

_GRACE_SECONDS = 2


def interrupt_soon(thread: threading.Thread) -> None:
    """Raises SystemExit in the thread unless it ends in a moment.

    An endless loop would otherwise take a share of the interpreter for the rest of the run.
    """

    def interrupt() -> None:
        if thread.is_alive() and thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
            )

    timer = threading.Timer(_GRACE_SECONDS, interrupt)
    timer.daemon = True
    timer.start()


def start_in_thread(job: Job, episode: LiveEpisode, on_end: Callable[[Verdict], None]) -> None:
    """Starts the episode. `on_end` is called in its thread."""
    has_ended = False

    def play() -> None:
        nonlocal has_ended
        EPISODE.set(episode)
        try:
            verdict = job.play(episode)
        except BaseException as error:
            verdict = error_verdict(error)
        has_ended = True
        on_end(verdict)

    def interrupt_if_running() -> None:
        if not has_ended:
            interrupt_soon(thread)

    thread = threading.Thread(target=play, name="episode", daemon=True)
    episode.on_stop(interrupt_if_running)
    thread.start()
