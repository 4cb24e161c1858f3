"""Seeded traffic of several clients and priorities through the queue and the three schedulers."""

import random
from collections import Counter

import pytest

from common.scheduling.aging import STARVATION_LIMITS
from common.scheduling.blocks import BlockPool
from common.scheduling.fair_queue import FairQueue
from common.scheduling.prefix import BlockKeys
from common.scheduling.quota import Quota
from common.scheduling.tenant import Priority, Tenant
from decode_node.scheduler import DecodeScheduler, Sequence
from encode_node.scheduler import EncodeScheduler
from prefill_node.prompt import Prompt
from prefill_node.scheduler import PrefillScheduler

seeds = pytest.mark.parametrize("seed", range(25))
BACKGROUND, NORMAL, INTERACTIVE = (Tenant("a", 1, priority) for priority in Priority)


def serve(queue):
    queue.admit(item := queue.next())
    queue.remove(item)
    return item


def prompt(number, length, tenant):
    made = Prompt(number, number, [number] * length, [], BlockKeys().extend([number] * length))
    made.tenant = tenant
    return made


@seeds
def test_busy_clients_are_served_in_proportion_to_their_weights(seed):
    rng, queue, served = random.Random(seed), FairQueue(), Counter()
    tenants = [Tenant(name, rng.choice([1, 2, 5])) for name in "abc"]
    for tenant in tenants:  # each sends all it has before the next begins
        for number in range(400):
            queue.add((tenant, number, cost := rng.randint(1, 50)), tenant, cost)
    for _ in range(300):
        tenant, _, cost = serve(queue)
        served[tenant] += cost / tenant.weight
    assert len(served) == 3 and max(served.values()) - min(served.values()) <= 50


@seeds
def test_a_newcomer_does_not_queue_behind_a_flood(seed):
    rng, queue = random.Random(seed), FairQueue()
    for number in range(500):
        queue.add(number, Tenant("flood"), 10)
    for _ in range(rng.randrange(400)):
        serve(queue)
    for number in queue.waiting[rng.randrange(50, 500) :]:
        queue.remove(number)
    queue.add("new", Tenant("other"), 10)
    assert "new" in [serve(queue) for _ in range(2)]


def test_a_flood_keeps_its_share_among_clients_that_send_one_at_a_time():
    queue, served = FairQueue(), Counter()
    for number in range(200):
        queue.add(("flood", number), Tenant("flood"), 10)
    for name in "abc":
        queue.add((name, 0), Tenant(name), 10)
    for number in range(1, 401):
        name, _ = serve(queue)
        served[name] += 1
        queue.add((name, 200 + number), Tenant(name), 10)
    assert len(served) == 4 and all(70 <= count <= 130 for count in served.values())


def test_background_makes_room_also_when_normal_work_has_its_turn_before_interactive():
    queue = FairQueue()
    queue.add("holder", BACKGROUND, 1)
    queue.admit("holder")
    queue.add("normal", NORMAL, 1)
    for number in range(9):
        queue.add(number, INTERACTIVE, 1)
    while queue.next() != "normal":
        serve(queue)
    assert queue.evict(lambda _, leaving: bool(leaving)) == ["holder"]


def test_each_priority_advances_under_a_flood_of_higher_ones():
    queue = FairQueue()
    for tenant in (BACKGROUND, NORMAL, INTERACTIVE):
        for number in range(200):
            queue.add((tenant, number), tenant, 1)
    served = [serve(queue)[0] for _ in range(170)]
    assert served[0] == INTERACTIVE and served.count(BACKGROUND) == 170 // (STARVATION_LIMITS[Priority.BACKGROUND] + 1)
    assert served.count(BACKGROUND) < served.count(NORMAL) < served.count(INTERACTIVE)


def test_a_full_queue_has_a_bounded_reserve_for_others():
    quota, flood = Quota(), Tenant("flood")
    for tenant, places in ((flood, 100), (BACKGROUND, 0), (Tenant("other"), 25), (INTERACTIVE, 0)):
        for _ in range(places):
            assert quota.has_room(tenant, 100)
            quota.take(tenant)
        assert not quota.has_room(tenant, 100)


def test_an_interactive_piece_goes_between_background_pieces():
    scheduler, order = EncodeScheduler(pages=64, batch=1), []
    for room in range(8):
        scheduler.want(room, bytes([room]), 1, 1, BACKGROUND)
    while len(order) < 10:
        for room in scheduler.requests():
            scheduler.awaited(room).features = "pixels"
        (piece,) = scheduler.plan()
        if len(order) == 1:
            scheduler.want(8, b"new", 1, 1, INTERACTIVE)
            scheduler.want(9, bytes([7]), 1, 1, INTERACTIVE)  # the same as a waiting one
        order += scheduler.apply(piece, True)
    assert order == [0, 1, 8, 7, 9, 2, 3, 4, 5, 6]


def test_an_interactive_prompt_takes_the_next_step_alone_and_memory_only_from_background():
    for holder, is_evicted in ((BACKGROUND, True), (NORMAL, False), (INTERACTIVE, False)):
        scheduler = PrefillScheduler(BlockPool(10), BlockPool(0), 32)
        scheduler.add(long := prompt(1, 128, holder))
        scheduler.admit()
        scheduler.apply(scheduler.plan())
        scheduler.add(short := prompt(2, 20, INTERACTIVE))
        scheduler.admit()
        assert ({chunk.prompt for chunk in scheduler.apply(scheduler.plan())} == {short}) == (holder != INTERACTIVE)
        scheduler.add(prompt(3, 100, INTERACTIVE))
        assert scheduler.admit() == [] and scheduler.evict() == [long] * is_evicted


def test_on_decode_nobody_waits_for_work_that_is_itself_held_back():
    def sequence(number, final_length, tenant):
        return Sequence(number, number, [0] * 9, 8, final_length, has_kv=True, tenant=tenant)

    scheduler = DecodeScheduler(BlockPool(12), max_batch=5)
    first, second, normal = sequence(1, 190, INTERACTIVE), sequence(2, 190, INTERACTIVE), sequence(3, 20, NORMAL)
    for each in (first, second, normal):
        scheduler.add(each)
    assert scheduler.admit() == [first, normal]

    scheduler = DecodeScheduler(BlockPool(12), max_batch=1)
    scheduler.add(background := sequence(1, 20, BACKGROUND))
    scheduler.admit()
    assert scheduler.plan(least=Priority.NORMAL) == ([], [])
    scheduler.add(sequence(2, 20, NORMAL))
    assert scheduler.plan(least=Priority.NORMAL) == ([background], [])


def test_prompts_on_decode_take_turns_and_yield_only_to_streams_that_matter():
    for stream, budget in ((NORMAL, 10), (BACKGROUND, 256)):
        scheduler = DecodeScheduler(BlockPool(1000), max_batch=9)
        scheduler.add(Sequence(0, 0, [0] * 9, 8, 99, tenant=stream))
        scheduler.receive(*scheduler.admit())
        urgent, normal = (Sequence(n, n, [n] * 5000, 5000, 5001, has_kv=True) for n in (1, 2))
        urgent.tenant, normal.tenant = INTERACTIVE, NORMAL
        for each in (urgent, normal):
            scheduler.add(each)
        scheduler.admit()
        for _ in range(5):
            scheduler.plan(prefill_budget=10)
            scheduler.apply()[0].tokens.append(0)
        assert (urgent.computed, normal.computed) == (4 * budget, budget)


@seeds
def test_decode_finishes_every_priority_and_never_preempts_interactive_work(seed):
    rng, scheduler, live, preempted = random.Random(seed), DecodeScheduler(BlockPool(12), max_batch=5), {}, Counter()
    arrivals = [(number, rng.choice([BACKGROUND, NORMAL, INTERACTIVE])) for number in range(30)]

    def submit(number, length, final_length, tenant, is_resumed):
        tokens = [number % 3] * (length + 1)  # so that they share blocks
        live[number] = Sequence(number, number, tokens, length, final_length, tenant=tenant, is_resumed=is_resumed)
        scheduler.add(live[number])

    for _ in range(10_000):
        if arrivals and rng.random() < 0.05:
            number, tenant = arrivals.pop(0)
            submit(number, rng.randint(1, 60), rng.randint(70, 190), tenant, False)
        for sequence in scheduler.admit():
            scheduler.receive(sequence)
        evicted = scheduler.evict()
        batch, released = scheduler.plan()
        held = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert all(not sequence.needs_block and held[sequence.blocks[-1]] == 1 for sequence in batch)
        for sequence in scheduler.apply():
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.final_length:
                scheduler.release(live.pop(sequence.attempt))
        for sequence in evicted:
            scheduler.release(sequence)
        for each in evicted + released:
            preempted[each.tenant] += 1
            submit(each.attempt, len(each.tokens) - 1, each.final_length, each.tenant, True)
        if not arrivals and not live:
            break
    assert not arrivals and not live and scheduler.pool.used == 0
    assert preempted.total() > 0 and preempted[INTERACTIVE] == 0
