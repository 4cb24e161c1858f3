"""The router's shared places and bytes, under seeded traffic of several clients and priorities."""

import asyncio
import random
from contextlib import suppress

import pytest

from common.fair_semaphore import FairSemaphore
from common.scheduling.tenant import Priority, Tenant
from router.budget import Budget, Claim
from router.errors import RequestError
from router.media.store import ItemStore

BACKGROUND, NORMAL, INTERACTIVE = (Tenant("a", 1, priority) for priority in Priority)
OTHER = Tenant("other")
seeds = pytest.mark.parametrize("seed", range(10))


async def turns(count=5):
    for _ in range(count):
        await asyncio.sleep(0)


async def holder(budget, tenant, size_bytes, thing=None, is_answering=False):
    """A request that holds its bytes until it is cancelled."""

    async def hold():
        async with (claim := Claim(tenant)).held():
            budget.hold(claim, thing or object(), size_bytes)
            claim.is_answering = is_answering
            await asyncio.Future()

    task = asyncio.create_task(hold())
    await turns()
    return task


def is_refused(task):
    return task.done() and task.exception().status == 503


@pytest.mark.parametrize(
    ("flood", "newcomer", "displaces"),
    [(BACKGROUND, NORMAL, True), (NORMAL, INTERACTIVE, True), (NORMAL, OTHER, True), (NORMAL, BACKGROUND, False)],
)
def test_a_better_right_takes_the_reserve_and_then_the_place_of_the_newest_without_a_token(flood, newcomer, displaces):
    async def scenario():
        budget = Budget(100, "--flag")
        held = [await holder(budget, flood, 10, is_answering=number == 9) for number in range(11)]
        assert is_refused(held.pop())
        new = [await holder(budget, newcomer, 10) for _ in range(3)]
        assert list(map(is_refused, new)) == [not displaces] * 3
        assert [number for number, task in enumerate(held) if is_refused(task)] == [8] * displaces

    asyncio.run(scenario())


def test_the_client_that_holds_the_most_is_displaced_first():
    async def scenario():
        budget = Budget(100, "--flag")
        flood = [await holder(budget, BACKGROUND, 10) for _ in range(9)]
        modest = await holder(budget, Tenant("other", 1, Priority.BACKGROUND), 10)
        await holder(budget, NORMAL, 30)
        assert is_refused(flood[-1]) and not modest.done()

    asyncio.run(scenario())


def test_a_request_that_has_a_token_may_overdraw_unless_its_reply_is_unsent():
    budget, answering = Budget(100, "--flag"), Claim()
    answering.begin_answer()
    budget.hold(answering, "media", 300)
    with pytest.raises(RequestError, match="--flag"):
        budget.hold(Claim(), "another", 1)
    answering.unsent_reply_in = budget
    with pytest.raises(RequestError, match="--flag"):
        budget.hold(answering, "reply", 1)


def test_a_full_media_buffer_refuses_before_the_work_only_the_like_of_what_it_has_refused():
    class Item:
        size_bytes = 90

    async def scenario():
        store = ItemStore(0, 100)
        async with (first := Claim(BACKGROUND)).held():
            store.use(first, b"1", "large", Item(), 90)
            with pytest.raises(RequestError, match="--media-buffer-size"):
                store.use(Claim(BACKGROUND), b"2", "large", Item(), 90)
            with pytest.raises(RequestError, match="--media-buffer-size"):
                store.check_room(Claim(BACKGROUND), "large")
            store.check_room(Claim(BACKGROUND), "small")
            store.check_room(Claim(INTERACTIVE), "large")
        store.check_room(Claim(BACKGROUND), "large")

    asyncio.run(scenario())


@seeds
def test_a_budget_counts_what_is_held_once_and_stays_bounded(seed):
    async def scenario():
        rng, budget, live = random.Random(seed), Budget(100, "--flag"), {}
        for _ in range(200):
            size, tenant = rng.randint(1, 40), rng.choice([BACKGROUND, NORMAL, INTERACTIVE, OTHER])
            live[await holder(budget, tenant, size, size, rng.random() < 0.2)] = size
            if rng.random() < 0.3:
                rng.choice(list(live)).cancel()
                await turns()
            live = {task: size for task, size in live.items() if not (task.cancelled() or is_refused(task))}
            assert budget.used_bytes == sum(set(live.values())) <= 125

    asyncio.run(scenario())


def test_places_go_by_priority_and_share_and_background_leaves_half():
    async def scenario():
        semaphore, order, releases = FairSemaphore(4), [], []

        async def enter(tenant):
            releases.append(await semaphore.acquire(tenant))
            order.append(tenant)

        arrivals = [BACKGROUND] * 5 + [NORMAL] * 9 + [OTHER, INTERACTIVE]
        tasks = [asyncio.create_task(enter(tenant)) for tenant in arrivals]
        await turns()
        assert order == [BACKGROUND] * 2 + [NORMAL] * 3 + [INTERACTIVE]
        while releases:
            releases.pop(0)()
            await turns()
        await asyncio.gather(*tasks)
        assert order[6] == OTHER

    asyncio.run(scenario())


@seeds
def test_no_place_is_lost_to_a_cancel(seed):
    async def scenario():
        rng, semaphore, inside = random.Random(seed), FairSemaphore(4), set()

        async def visit(tenant):
            async with semaphore.place(tenant):
                inside.add(asyncio.current_task())
                assert len(inside) <= 6
                try:
                    await turns(rng.randint(0, 9))
                finally:
                    inside.remove(asyncio.current_task())

        tasks = []
        for _ in range(200):
            tasks.append(asyncio.create_task(visit(rng.choice([BACKGROUND, NORMAL, INTERACTIVE, OTHER]))))
            rng.choice(tasks).cancel()
            await turns(rng.randint(0, 1))
        for task in tasks:
            with suppress(asyncio.CancelledError):
                await task
        await asyncio.wait_for(asyncio.gather(*(semaphore.acquire(NORMAL) for _ in range(4))), 60)

    asyncio.run(scenario())
