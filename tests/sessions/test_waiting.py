"""A wait for a session is not the model's doing."""

import contextlib
import threading

import pytest

from episodes.players import Script, play_jobs
from grpo_trainer.core.episode import Verdict
from grpo_trainer.episodes.play import Job
from grpo_trainer.sessions import open_blocking_session, open_session
from support.router import TOKEN, running_router


@pytest.mark.slow
def test_episodes_that_wait_for_a_place_neither_time_out_nor_report_an_outage(tokenizer):
    outages = []
    with running_router("--sessions", "1") as router, contextlib.ExitStack() as held:
        options = {"url": router.url, "token": TOKEN, "on_wait": outages.append}
        held.enter_context(open_blocking_session(**options))

        def in_thread(_):
            with open_blocking_session(**options):
                return Verdict("Done")

        async def on_loop(_):
            async with open_session(**options):
                return Verdict("Done")

        (release := threading.Timer(5, held.close)).start()
        jobs = [Job("a", "test", in_thread), Job("b", "test", in_thread, on_loop)]
        episodes = play_jobs(jobs, Script(tokenizer, str), timeout_seconds=3, tries=1)
        release.join()
    assert ([(each.ending, each.seconds > 4) for each in episodes], outages) == ([("Done", True)] * 2, [])
