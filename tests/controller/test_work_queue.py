import asyncio

from grpo_operator.cluster import Key
from grpo_operator.work_queue import WorkQueue

A, B = Key("team", "a"), Key("team", "b")


def drive(reconcile, scenario):
    async def main():
        queue = WorkQueue(reconcile)
        workers = asyncio.create_task(queue.run(4))
        await asyncio.wait_for(scenario(queue), 30)
        workers.cancel()

    asyncio.run(main())


def test_changes_during_a_pass_make_one_more_pass_and_never_two_at_once():
    log, entered, go_on = [], asyncio.Queue(), asyncio.Event()

    async def reconcile(key):
        log.append("start")
        entered.put_nowait(key)
        await go_on.wait()
        log.append("end")

    async def scenario(queue):
        queue.add(A)
        await entered.get()
        for _ in range(5):
            queue.add(A)
            await asyncio.sleep(0)
        go_on.set()
        await entered.get()
        for _ in range(20):
            await asyncio.sleep(0)

    drive(reconcile, scenario)
    assert log == ["start", "end", "start", "end"]


def test_failing_run_is_retried_and_blocks_no_other():
    passes = asyncio.Queue()
    seen = []

    async def reconcile(key):
        passes.put_nowait(key)
        if key == A:
            raise KeyError("malformed")

    async def scenario(queue):
        queue.add(A)
        queue.add(B)
        seen.extend([await passes.get() for _ in range(3)])

    drive(reconcile, scenario)
    assert seen == [A, B, A]


def test_pass_that_is_cut_short_is_made_again_by_the_next_leader():
    async def main():
        begun = asyncio.Queue()

        async def never_done(key):
            begun.put_nowait(key.name)
            await asyncio.Event().wait()

        queue, names = WorkQueue(never_done), []
        queue.add(Key("team", "demo"))
        for _ in range(2):
            workers = asyncio.create_task(queue.run(2))
            names.append(await asyncio.wait_for(begun.get(), 60))
            workers.cancel()
            await asyncio.wait([workers])
        return names

    assert asyncio.run(main()) == ["demo", "demo"]
