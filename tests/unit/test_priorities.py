"""Seeded traffic of several clients and priorities through the queue and the schedulers."""

import random
from collections import Counter

import pytest

from common.engine.torch.scheduler import Scheduler
from common.scheduling.aging import STARVATION_LIMITS
from common.scheduling.blocks import BlockPool
from common.scheduling.duty import Duty
from common.scheduling.fair_queue import FairQueue
from common.scheduling.page_queue import PageQueue
from common.scheduling.quota import Quota
from common.scheduling.sequence import Piece, Sequence
from common.scheduling.tenant import Priority, Tenant
from encode_node.scheduler import EncodeScheduler

seeds = pytest.mark.parametrize("seed", range(25))
BACKGROUND, NORMAL, INTERACTIVE = (Tenant("a", 1, priority) for priority in Priority)


def serve(queue):
    queue.admit(item := queue.next())
    queue.remove(item)
    return item


def prompt(number, length, tenant, duty=Duty.PREFILL):
    return Sequence(number, duty, [number] * length, length + 1 + duty.decodes, tenant, number)


def handed_off(number, final_length, tenant, length=8, is_resumed=False):
    """With the token that prefill sampled. Some share blocks."""
    sequence = Sequence(number, Duty.DECODE, [number % 3] * length, final_length, tenant, number, is_resumed)
    sequence.tokens.append(number % 3)
    return sequence


def language_scheduler(blocks, chunk_tokens=256, max_batch=0):
    return Scheduler(BlockPool(blocks), BlockPool(0), chunk_tokens, max_batch)


def run_step(scheduler, **limits):
    assert scheduler.grow() is None
    scheduler.plan(**limits)
    return [chunk.sequence for chunk in scheduler.apply()]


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
    scheduler = language_scheduler(4, max_batch=1)
    scheduler.add(holder := handed_off(0, 20, BACKGROUND))
    scheduler.confirm(*scheduler.admit())
    scheduler.add(normal := handed_off(1, 20, NORMAL))
    assert scheduler.evict() == []
    for number in range(2, 11):
        scheduler.add(handed_off(number, 20, INTERACTIVE))
    while scheduler.queue.next() is not normal:
        serve(scheduler.queue)
    assert scheduler.evict() == [holder]


@pytest.mark.parametrize(
    ("holder", "newcomer", "gives_way"),
    [
        (BACKGROUND, NORMAL, True),
        (NORMAL, INTERACTIVE, True),
        (NORMAL, Tenant("other"), True),
        (NORMAL, NORMAL, False),
        (NORMAL, BACKGROUND, False),
    ],
)
def test_a_backlog_leaves_embedding_pages_to_a_prompt_with_a_better_right(holder, newcomer, gives_way):
    def photo(number, tenant):
        sequence = prompt(number, 40, tenant)
        sequence.pieces = [Piece(bytes([number]), [range(1, 33)])]
        pages.want(sequence)
        return sequence

    pages = PageQueue(BlockPool(8))
    backlog = [photo(number, holder) for number in range(9)]
    assert list(pages.admit()) == backlog[:4] and not pages.evict()
    backlog[3].pieces[0].arrived = True  # so only a higher priority may undo its encoding
    new, victim = photo(9, newcomer), backlog[3 if newcomer.priority > holder.priority else 2]
    assert not pages.admit() and pages.evict() == [victim] * gives_way
    pages.release(victim)
    assert list(pages.admit()) == [new if gives_way else backlog[4]]


def test_each_priority_advances_under_a_flood_of_higher_ones():
    queue = FairQueue()
    for tenant in (BACKGROUND, NORMAL, INTERACTIVE):
        for number in range(200):
            queue.add((tenant, number), tenant, 1)
    served = [serve(queue)[0] for _ in range(170)]
    assert served[0] == INTERACTIVE and served.count(BACKGROUND) == 170 // (STARVATION_LIMITS[Priority.BACKGROUND] + 1)
    assert served.count(BACKGROUND) < served.count(NORMAL) < served.count(INTERACTIVE)


def test_a_full_queue_has_a_bounded_reserve_that_a_second_flood_cannot_use_up():
    quota, flood = Quota(), Tenant("flood")
    for tenant, places in ((flood, 100), (BACKGROUND, 0), (Tenant("other"), 19), (INTERACTIVE, 6)):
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
        scheduler = language_scheduler(10, 32)
        scheduler.add(long := prompt(1, 128, holder))
        scheduler.admit()
        run_step(scheduler)
        scheduler.add(short := prompt(2, 20, INTERACTIVE))
        scheduler.admit()
        assert (run_step(scheduler) == [short]) == (holder != INTERACTIVE)
        scheduler.add(prompt(3, 100, INTERACTIVE))
        assert scheduler.admit() == [] and scheduler.evict() == [long] * is_evicted


def test_on_decode_nobody_waits_for_work_that_is_itself_held_back():
    scheduler = language_scheduler(12, max_batch=5)
    first, second, normal = handed_off(1, 190, INTERACTIVE), handed_off(2, 190, INTERACTIVE), handed_off(3, 20, NORMAL)
    for each in (first, second, normal):
        scheduler.add(each)
    assert scheduler.admit() == [first, normal]


def test_prompts_take_turns_and_yield_only_to_streams_that_matter():
    for tenant, budget in ((NORMAL, 10), (BACKGROUND, 256)):
        scheduler = language_scheduler(1000, max_batch=9)
        scheduler.add(stream := handed_off(0, 99, tenant))
        scheduler.confirm(*scheduler.admit())
        scheduler.add(urgent := prompt(1, 5000, INTERACTIVE, Duty.BOTH))
        scheduler.add(normal := prompt(2, 5000, NORMAL, Duty.BOTH))
        scheduler.admit()
        for _ in range(5):
            assert run_step(scheduler, prefill_budget=10)[0] is stream
            stream.tokens.append(0)
        assert (urgent.computed, normal.computed) == (4 * budget, budget)


def test_a_background_prompt_takes_a_quarter_of_the_budget_beside_a_stream():
    scheduler = language_scheduler(100, max_batch=9)
    scheduler.add(stream := handed_off(0, 99, NORMAL))
    scheduler.confirm(*scheduler.admit())
    scheduler.add(background := prompt(1, 500, BACKGROUND, Duty.BOTH))
    scheduler.admit()
    assert run_step(scheduler, prefill_budget=40) == [stream, background] and background.computed == 10


@pytest.mark.parametrize("duty", [Duty.PREFILL, Duty.BOTH, Duty.DECODE])
@pytest.mark.parametrize(
    ("of_stream", "of_prompt", "gives_way"),
    [
        (NORMAL, BACKGROUND, "prompt"),
        (NORMAL, NORMAL, "prompt"),
        (INTERACTIVE, NORMAL, "prompt"),
        (INTERACTIVE, INTERACTIVE, "prompt"),
        (BACKGROUND, NORMAL, "stream"),
    ],
)
def test_a_stream_takes_the_memory_of_work_with_no_token_unless_that_is_more_urgent(
    of_stream, of_prompt, gives_way, duty
):
    scheduler = language_scheduler(40, chunk_tokens=4, max_batch=9)
    scheduler.add(stream := handed_off(0, 99, of_stream))
    scheduler.confirm(*scheduler.admit())
    scheduler.add(long := prompt(1, 38 * 16 - 1, of_prompt, duty))
    assert scheduler.admit() == [long]
    while not (victim := scheduler.grow()):
        assert run_step(scheduler)[0] is stream
        stream.tokens.append(0)
    assert victim is {"prompt": long, "stream": stream}[gives_way]
    scheduler.release(victim)
    assert run_step(scheduler) == ([stream] if victim is long else [long] * duty.prefills)


@seeds
@pytest.mark.parametrize("duty", [Duty.DECODE, Duty.BOTH])
def test_every_priority_finishes_and_an_interactive_stream_is_never_preempted(seed, duty):
    rng, scheduler, live, preempted = random.Random(seed), language_scheduler(12, max_batch=5), {}, Counter()
    arrivals = [(number, rng.choice([BACKGROUND, NORMAL, INTERACTIVE])) for number in range(30)]

    def submit(number, length, final_length, tenant, is_resumed):
        if duty is Duty.DECODE:
            live[number] = handed_off(number, final_length, tenant, length - 1, is_resumed)
        else:
            live[number] = Sequence(number, duty, [number % 3] * length, final_length, tenant, number, is_resumed)
        scheduler.add(live[number])

    for _ in range(10_000):
        if arrivals and rng.random() < 0.05:
            number, tenant = arrivals.pop(0)
            submit(number, rng.randint(2, 61), rng.randint(70, 190), tenant, False)
        for sequence in scheduler.admit():
            if duty is Duty.DECODE:
                scheduler.confirm(sequence)
        evicted = scheduler.evict()
        for sequence in evicted:
            scheduler.release(sequence)
        while victim := scheduler.grow():
            scheduler.release(victim)
            evicted.append(victim)
        chunks = scheduler.plan()
        held = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert all(not each.sequence.needs_block and held[each.sequence.blocks[-1]] == 1 for each in chunks)
        for sequence in [chunk.sequence for chunk in scheduler.apply() if chunk.samples]:
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.final_length:
                scheduler.release(live.pop(sequence.attempt))
        for each in evicted:
            preempted[each.tenant] += each.is_streaming
            submit(each.attempt, len(each.tokens), each.final_length, each.tenant, True)
        if not arrivals and not live:
            break
    assert not arrivals and not live and scheduler.pool.used == 0
    assert preempted.total() > 0 and preempted[INTERACTIVE] == 0
