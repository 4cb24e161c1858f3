"""Seeded traffic of several clients and priorities through the line and the three schedulers."""

import random
from collections import Counter

import pytest

from common.scheduling.aging import PATIENCE
from common.scheduling.blocks import BlockPool
from common.scheduling.fair_queue import Line
from common.scheduling.prefix import BlockKeys
from common.scheduling.quota import Holdings
from common.scheduling.tenant import Claim, Priority
from decode_node.scheduler import DecodeScheduler, Sequence
from encode_node.scheduler import EncodeScheduler
from prefill_node.prompt import Prompt
from prefill_node.scheduler import PrefillScheduler

seeds = pytest.mark.parametrize("seed", range(25))
BACKGROUND, NORMAL, INTERACTIVE = (Claim("a", 1, priority) for priority in Priority)


def serve(line):
    line.admit(item := line.next())
    line.remove(item)
    return item


def prompt(number, length, claim):
    made = Prompt(number, number, [number] * length, [], BlockKeys().extend([number] * length))
    made.claim = claim
    return made


@seeds
def test_busy_clients_are_served_in_proportion_to_their_weights(seed):
    rng, line, served = random.Random(seed), Line(), Counter()
    claims = [Claim(name, rng.choice([1, 2, 5])) for name in "abc"]
    for claim in claims:  # each sends all it has before the next begins
        for number in range(400):
            line.add((claim, number, cost := rng.randint(1, 50)), claim, cost)
    for _ in range(300):
        claim, _, cost = serve(line)
        served[claim] += cost / claim.weight
    assert len(served) == 3 and max(served.values()) - min(served.values()) <= 50


@seeds
def test_a_newcomer_does_not_queue_behind_a_flood(seed):
    rng, line = random.Random(seed), Line()
    for number in range(500):
        line.add(number, Claim("flood"), 10)
    for _ in range(rng.randrange(400)):
        serve(line)
    for number in line.waiting[rng.randrange(50, 500) :]:
        line.remove(number)
    line.add("new", Claim("other"), 10)
    assert "new" in [serve(line) for _ in range(2)]


def test_a_flood_keeps_its_share_among_clients_that_send_one_at_a_time():
    line, served = Line(), Counter()
    for number in range(200):
        line.add(("flood", number), Claim("flood"), 10)
    for name in "abc":
        line.add((name, 0), Claim(name), 10)
    for number in range(1, 401):
        name, _ = serve(line)
        served[name] += 1
        line.add((name, 200 + number), Claim(name), 10)
    assert len(served) == 4 and all(70 <= count <= 130 for count in served.values())


def test_background_makes_room_also_when_normal_work_has_its_turn_before_interactive():
    line = Line()
    line.add("holder", BACKGROUND, 1)
    line.admit("holder")
    line.add("normal", NORMAL, 1)
    for number in range(9):
        line.add(number, INTERACTIVE, 1)
    while line.next() != "normal":
        serve(line)
    assert line.evict(lambda _, leaving: bool(leaving)) == ["holder"]


def test_each_priority_advances_under_a_flood_of_higher_ones():
    line = Line()
    for claim in (BACKGROUND, NORMAL, INTERACTIVE):
        for number in range(200):
            line.add((claim, number), claim, 1)
    served = [serve(line)[0] for _ in range(170)]
    assert served[0] == INTERACTIVE and served.count(BACKGROUND) == 170 // (PATIENCE[Priority.BACKGROUND] + 1)
    assert served.count(BACKGROUND) < served.count(NORMAL) < served.count(INTERACTIVE)


def test_a_full_queue_has_a_bounded_reserve_for_others():
    holdings, flood = Holdings(), Claim("flood")
    for claim, places in ((flood, 100), (BACKGROUND, 0), (Claim("other"), 25), (INTERACTIVE, 0)):
        for _ in range(places):
            assert holdings.has_room(claim, 100)
            holdings.take(claim)
        assert not holdings.has_room(claim, 100)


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
    def sequence(number, final_length, claim):
        return Sequence(number, number, [0] * 9, 8, final_length, has_kv=True, claim=claim)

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
        scheduler.add(Sequence(0, 0, [0] * 9, 8, 99, claim=stream))
        scheduler.receive(*scheduler.admit())
        urgent, normal = (Sequence(n, n, [n] * 5000, 5000, 5001, has_kv=True) for n in (1, 2))
        urgent.claim, normal.claim = INTERACTIVE, NORMAL
        for each in (urgent, normal):
            scheduler.add(each)
        scheduler.admit()
        for _ in range(5):
            scheduler.plan(beside_tokens=10)
            scheduler.apply()[0].tokens.append(0)
        assert (urgent.computed, normal.computed) == (4 * budget, budget)


@seeds
def test_decode_finishes_every_priority_and_never_preempts_interactive_work(seed):
    rng, scheduler, live, preempted = random.Random(seed), DecodeScheduler(BlockPool(12), max_batch=5), {}, Counter()
    arrivals = [(number, rng.choice([BACKGROUND, NORMAL, INTERACTIVE])) for number in range(30)]

    def submit(number, length, final_length, claim, is_resumed):
        tokens = [number % 3] * (length + 1)  # so that they share blocks
        live[number] = Sequence(number, number, tokens, length, final_length, claim=claim, is_resumed=is_resumed)
        scheduler.add(live[number])

    for _ in range(10_000):
        if arrivals and rng.random() < 0.05:
            number, claim = arrivals.pop(0)
            submit(number, rng.randint(1, 60), rng.randint(70, 190), claim, False)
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
            preempted[each.claim] += 1
            submit(each.attempt, len(each.tokens) - 1, each.final_length, each.claim, True)
        if not arrivals and not live:
            break
    assert not arrivals and not live and scheduler.pool.used == 0
    assert preempted.total() > 0 and preempted[INTERACTIVE] == 0
