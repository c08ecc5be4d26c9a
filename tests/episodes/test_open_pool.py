"""A pool that takes orders for as long as a run trains."""

import contextlib
import gc
import threading
import weakref

from episodes.players import Script
from grpo_api.episodes import Episodes
from grpo_trainer.core.episode import Verdict
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.sampling.local import LocalSampler


@contextlib.contextmanager
def playing(**limits):
    """Gives a function that plays some jobs in one and the same pool."""
    sampler = LocalSampler(Script(None, None))
    with Pool(Episodes(**limits)).open(sampler, 2) as pool:

        def play(*jobs):
            ended = {}
            pool.add([Order(job, 0, 0) for job in jobs], 0, ended.__setitem__)
            while len(ended) < len(jobs):
                pool.advance()
            return [ended[at] for at in range(len(jobs))]

        yield play


def job(work):
    """Its episode's metrics say whether it ran on a shared loop."""

    def play(_):
        work()
        return Verdict("Done", metrics={"shared": threading.current_thread().name == "episodes"})

    async def play_on_loop(episode):
        return play(episode)

    return Job("task", "tag", play, play_on_loop)


def test_orders_that_come_after_a_loop_was_blocked_get_a_new_one():
    release = threading.Event()
    with playing(timeout_seconds=1) as play:
        blocker, moved = play(job(lambda: release.wait(60)), job(lambda: None))
        (later,) = play(job(lambda: None))
    release.set()
    assert (blocker.ending, moved.metrics, later.metrics) == ("TimedOut", {"shared": False}, {"shared": True})


def test_pool_keeps_nothing_of_episodes_that_are_final():
    with playing() as play:
        first = job(lambda: None)
        references = [weakref.ref(first), weakref.ref(play(first)[0])]
        del first
        play(job(lambda: None))
        gc.collect()
        assert [each() for each in references] == [None, None]
