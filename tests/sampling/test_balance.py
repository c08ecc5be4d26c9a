"""Which server gets a request, and which request goes first."""

import asyncio
from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.sampling.balance import Balance, Server
from grpo_trainer.sampling.slots import Slots
from grpo_trainer.sampling.wire import ServerReport


def servers_with(*loads):
    return [Server(ServerReport(id=str(at), url=""), others=load) for at, load in enumerate(loads)]


def send(balance, servers, group):
    (server := balance.choose(servers, group)).own += 1
    return server


@given(
    servers=st.integers(1, 64), groups=st.integers(1, 200), size=st.integers(1, 16), rank=st.integers(0, 99)
)
def test_groups_stay_together_and_load_is_even(servers, groups, size, rank):
    pool, balance, homes = servers_with(*[0] * servers), Balance(rank), defaultdict(set)
    for group in range(groups):
        homes[group] |= {send(balance, pool, group) for _ in range(size)}
    assert {len(each) for each in homes.values()} == {1}
    assert max(each.load for each in pool) - min(each.load for each in pool) <= size


def test_later_turn_returns_to_its_cache_until_that_is_gone_or_far_busier():
    pool, balance = servers_with(0, 1, 2), Balance()
    assert send(balance, pool, 7) is pool[0]
    pool[0].others = 20
    assert send(balance, pool, 7) is pool[0]
    pool[0].others = 200
    assert send(balance, pool, 7) is pool[1]
    assert send(balance, [pool[0], pool[2]], 7) is pool[2]
    pool[2].others = 10
    balance.forget()
    assert send(balance, pool, 7) is pool[1]


def test_older_groups_get_a_slot_first_and_one_that_gives_up_keeps_none():
    async def play():
        slots, order = Slots(), []

        async def ask(group):
            async with slots.taken(group):
                order.append(group)
                await asyncio.sleep(0)

        async with slots.taken(0):
            tasks = {group: asyncio.create_task(ask(group)) for group in (9, 2, 1, 5, 3)}
            await asyncio.sleep(0)
            tasks[3].cancel()
        tasks[1].cancel()  # it has been given the slot, and does not know yet
        await asyncio.wait(tasks.values(), timeout=10)
        return order

    assert asyncio.run(play()) == [2, 5, 9]
