"""Seeded random traffic through each scheduler, against a simulated memory that shows who wrote what."""

import random
from itertools import chain

import pytest
from msgspec.structs import astuple

from common.engine.torch.scheduler import Chunk, Scheduler
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool
from common.scheduling.duty import Duty
from common.scheduling.prefix import BlockKeys, check_layout, media_span
from common.scheduling.sequence import Piece, Sequence
from encode_node.scheduler import EncodeScheduler

IMAGE = range(20, 37)

seeds = pytest.mark.parametrize("seed", range(25))


def make_sequence(number, tokens, pieces=(), duty=Duty.PREFILL, output=1):
    spans = [media_span(piece.key, each.start, each.stop, None) for piece in pieces for each in piece.ranges]
    sequence = Sequence(number, duty, list(tokens), len(tokens) + output, arrival_ns=number, keys=BlockKeys(b"", spans))
    sequence.pieces = list(pieces) if duty.prefills else []
    return sequence


class Traffic:
    """Sequences with these duties, from few enough prompts that they share blocks, in a pool that is too small."""

    def __init__(self, seed, duties, state_blocks=0, whole_runs=()):
        self.rng = rng = random.Random(seed)
        self.chunk_tokens, self.state_blocks, self.whole_runs = rng.randint(8, 64), state_blocks, list(whole_runs)
        pools = BlockPool(16 + 2 * state_blocks), BlockPool(5)
        self.scheduler = Scheduler(*pools, self.chunk_tokens, max_batch=4, state_blocks=state_blocks)
        self.arrivals = [(number, rng.choice(duties), rng.choice([b"cat", b"dog"])) for number in range(30)]
        self.live, self.images, self.histories, self.prefixes = set(), {}, {}, {}
        self.memory = [[None] * BLOCK_TOKENS for _ in range(pools[0].total)]
        self.hits = self.preemptions = 0

    def submit(self, number, duty, image, tokens, output):
        sequence = make_sequence(number, tokens, [Piece(image, [IMAGE])], duty, output if duty.decodes else 1)
        sequence.whole_runs = self.whole_runs if duty.prefills else []
        self.live.add(sequence)
        self.images[number] = image
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.release(sequence)

    def history(self, sequence):
        """For each token, a number that stands for all that its KV depends on."""
        history = self.histories.setdefault(sequence, [])
        for position in range(len(history), len(sequence.tokens)):
            image = self.images[sequence.attempt] if position >= 20 else None
            prefix = history[-1] if history else None, sequence.tokens[position], image
            history.append(self.prefixes.setdefault(prefix, len(self.prefixes)))
        return history

    def write(self, sequence, start, end):
        blocks = {sequence.blocks[p // BLOCK_TOKENS] for p in range(start, end)}
        assert not any(blocks & set(other.blocks) for other in self.scheduler.running if other is not sequence)
        history = self.history(sequence)
        for position in range(start, end):
            self.memory[sequence.blocks[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = history[position]
        assert list(chain.from_iterable(self.memory[block] for block in sequence.blocks))[:end] == history[:end]
        for blocks in (sequence.state.blocks, sequence.state.saved):
            for index, block in enumerate(blocks):
                self.memory[block] = [("state", index, history[end - 1])] * BLOCK_TOKENS

    def compute(self, sequence, start, end):
        assert not any(end in run[1:] for run in sequence.whole_runs)
        if start:
            state = [self.memory[block][0] for block in sequence.state.restored or sequence.state.blocks]
            assert state == [("state", index, self.history(sequence)[start - 1]) for index in range(self.state_blocks)]
        self.write(sequence, start, end)

    def append(self, sequence):
        sequence.tokens.append(sequence.attempt % 2)
        if len(sequence.tokens) == sequence.final_length:
            self.end(sequence)

    def transfer(self):
        rng = self.rng
        self.hits += sum(sequence.computed for sequence in self.scheduler.admit())
        self.scheduler.pages.admit()
        for sequence in sorted(self.live, key=lambda each: each.attempt):
            for piece in sequence.missing(sequence.computed):
                piece.arrived = bool(piece.pages) and rng.random() < 0.3
                self.scheduler.wake(sequence)
        for sequence in list(self.scheduler.running):
            if sequence.duty is Duty.PREFILL and sequence.computed == sequence.initial_length and rng.random() < 0.5:
                self.end(sequence)
            if sequence.duty is Duty.DECODE and sequence.computed < sequence.initial_length and rng.random() < 0.5:
                self.write(sequence, sequence.computed, sequence.initial_length)
                self.scheduler.confirm(sequence)
            if sequence.duty is Duty.DECODE and not sequence.is_streaming and rng.random() < 0.5:
                self.append(sequence)

    def step(self):
        rng, scheduler = self.rng, self.scheduler
        if self.arrivals and rng.random() < 0.3:
            tokens = [0] * rng.randint(40, 60) + [rng.randint(1, 2)] * rng.randint(1, 20)
            self.submit(*self.arrivals.pop(0), tokens, rng.randint(60, 120))
        self.transfer()
        while victim := scheduler.grow() or next(iter(scheduler.pages.evict()), None):
            streams = [each for each in scheduler.running if each.is_streaming]
            assert not victim.is_streaming or (victim.arrival_ns, len(streams)) == (
                max(each.arrival_ns for each in streams),
                len(scheduler.running),
            )
            self.end(victim)
            left = victim.final_length - len(victim.tokens)
            duty = victim.duty if left > 1 else Duty.PREFILL
            self.submit(victim.attempt, duty, self.images[victim.attempt], victim.tokens, left)
            self.preemptions += 1
        chunks = scheduler.plan(prefill_budget=7)
        assert all(each.computable or not each.awaits_encoder for each in scheduler.running)
        streams = [chunk.sequence for chunk in chunks if not chunk.is_prompt]
        lengths = [c.end - c.start - len(IMAGE) * (c.end == IMAGE.stop and bool(self.whole_runs)) for c in chunks]
        assert sum(lengths) - len(streams) <= (7 if streams else self.chunk_tokens)
        assert sum(sequence.duty.decodes and not sequence.is_partial for sequence in scheduler.running) <= 4
        if chunks and rng.random() < 0.01:  # a cancel, and whatever it admits, in the middle of the step
            self.end(rng.choice(chunks).sequence)
            self.transfer()
        for sequence, start, end, _ in map(astuple, chunks):
            assert all(piece.arrived and piece.pages for piece in sequence.pieces if list(piece.within(start, end)))
            self.compute(sequence, start, end)
        for chunk in scheduler.apply():
            if chunk.samples and chunk.sequence.duty.decodes:
                self.append(chunk.sequence)


@seeds
@pytest.mark.parametrize(
    "duties", [[Duty.PREFILL], [Duty.DECODE], [Duty.BOTH], [Duty.PREFILL, Duty.BOTH, Duty.DECODE]], ids="+".join
)
@pytest.mark.parametrize("layers", [{}, {"state_blocks": 2}, {"whole_runs": [IMAGE]}], ids="".join)
def test_every_sequence_is_computed_on_its_own_history_in_a_small_pool(seed, duties, layers, monkeypatch):
    monkeypatch.setattr("common.scheduling.snapshots._LEAST_GAIN_TOKENS", BLOCK_TOKENS)
    traffic = Traffic(seed, duties, **layers)
    for _ in range(20_000):
        traffic.step()
        if not traffic.arrivals and not traffic.live:
            break
    assert not traffic.arrivals and not traffic.live and traffic.hits > 0
    assert traffic.preemptions > 0 or duties == [Duty.PREFILL]
    assert traffic.scheduler.pool.used == traffic.scheduler.pages.pool.used == 0


def run_until_parked(scheduler):
    spans = []
    while scheduler.admit() or scheduler.running:
        if not scheduler.plan():
            break
        spans += [(chunk.start, chunk.end) for chunk in scheduler.apply()]
    return spans


def arrive(scheduler, sequence, index):
    assert sequence.pieces[index].pages
    sequence.pieces[index].arrived = True
    scheduler.wake(sequence)


def three_pieces():
    pieces = [Piece(bytes([start]), [range(start, start + 32)]) for start in (4, 38, 72)]
    scheduler = Scheduler(BlockPool(8), BlockPool(6), 200, 0)
    scheduler.add(sequence := make_sequence(1, [0] * 110, pieces))
    assert scheduler.pages.admit() == {sequence: [0, 1, 2]}
    return scheduler, sequence


def test_a_prompt_overlaps_its_encoding_and_holds_no_block_while_it_waits():
    scheduler, sequence = three_pieces()
    for index, spans in enumerate([[], [(0, 32)], [(32, 64)]]):
        assert run_until_parked(scheduler) == spans and scheduler.pool.used == 0
        arrive(scheduler, sequence, index)
    assert run_until_parked(scheduler) == [(64, 110)]


def test_a_prompt_whose_beginning_was_lost_from_the_cache_waits_for_all_its_pieces():
    scheduler, sequence = three_pieces()
    arrive(scheduler, sequence, 0)
    assert run_until_parked(scheduler) == [(0, 32)]
    scheduler.add(whole_pool := make_sequence(2, [1] * 128))
    assert run_until_parked(scheduler) == [(0, 128)]
    scheduler.release(whole_pool)
    arrive(scheduler, sequence, 1)
    assert run_until_parked(scheduler) == []
    arrive(scheduler, sequence, 2)
    assert run_until_parked(scheduler) == [(0, 110)]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler(BlockPool(100), BlockPool(0), 64, 0)
    scheduler.add(make_sequence(1, [1] * 1000))
    scheduler.add(make_sequence(2, [2] * 20))
    scheduler.admit()
    assert {chunk.sequence.attempt: chunk.end for chunk in scheduler.plan()} == {1: 44, 2: 20}


@pytest.mark.parametrize("ranges", [[range(3, 3)], [range(-1, 2)], [range(5, 11)], [range(0, 4), range(3, 6)]])
def test_bad_offsets_are_refused(ranges):
    with pytest.raises(ValueError, match="offsets"):
        check_layout(ranges, 10)


def test_beside_a_stream_a_prompt_gets_fewer_tokens_the_longer_its_context():
    scheduler, sizes = Scheduler(BlockPool(100), BlockPool(0), 256, max_batch=4, doubling_tokens=100), []
    scheduler.add(stream := make_sequence(0, [1], duty=Duty.DECODE, output=50))
    scheduler.add(prompt := make_sequence(1, [2] * 400, duty=Duty.BOTH))
    scheduler.admit()
    scheduler.confirm(stream)
    while prompt.computed < 300:
        stream.tokens.append(1)
        token, chunk = scheduler.plan(prefill_budget=100)
        assert token.sequence is stream
        sizes.append(chunk.end - chunk.start)
        scheduler.apply()
    assert sizes == [100, 50, 40, 35, 31, 29, 26]
    scheduler.release(stream)
    assert scheduler.plan(prefill_budget=100) == [Chunk(prompt, 311, 400)]


@seeds
def test_encode_gives_every_room_its_own_embedding(seed):
    rng = random.Random(seed)
    scheduler, memory = EncodeScheduler(pages=8, batch=2), {}
    arrivals, keys, filled, asked = list(range(80)), {}, {}, []

    def leave(room):
        scheduler.release(room)
        keys.pop(room)
        filled.pop(room, None)

    for _ in range(5000):
        if arrivals and rng.random() < 0.6:
            room = arrivals.pop()
            keys[room] = bytes([rng.randrange(9)])
            piece = scheduler.want(room, keys[room], 1, 1 + keys[room][0] % 3)
            if piece.encoded:
                filled[room] = piece.pages
        asked += scheduler.requests()
        if asked and rng.random() < 0.7 and (piece := scheduler.awaited(room := asked.pop(0))):
            piece.features = keys[room]
        batch = scheduler.plan()
        assert len(batch) <= 2 and len({piece.key for piece in batch}) == len(batch)
        if keys and rng.random() < 0.1:
            leave(rng.choice(list(keys)))
            asked += scheduler.requests()
        for piece in batch:
            succeeded = rng.random() < 0.9
            memory |= dict.fromkeys(piece.pages, piece.features if succeeded else "garbage")
            for room in scheduler.apply(piece, succeeded):
                if succeeded:
                    filled[room] = piece.pages
                else:
                    leave(room)
        for room, pages in list(filled.items()):
            assert {memory[page] for page in pages} == {keys[room]}
            if rng.random() < 0.3:
                leave(room)
        if not arrivals and not keys:
            break
    assert not arrivals and not keys
    assert (scheduler.used_pages, scheduler.waiting, scheduler.running) == (0, 0, 0)


def test_an_encode_batch_is_bounded_by_its_rows():
    scheduler, batches = EncodeScheduler(pages=8, batch=8, batch_rows=100), []
    for room, rows in enumerate([101, 99, 1, 1]):
        scheduler.want(room, bytes([room]), rows, 1).features = "pixels"
    scheduler.requests()
    while batch := scheduler.plan():
        batches.append([room for piece in batch for room in scheduler.apply(piece, True)])
    assert batches == [[0], [1, 2], [3]]


def test_an_encoders_reused_pages_are_in_rising_order():
    scheduler = EncodeScheduler(pages=4, batch=1)
    for room in range(3):
        piece = scheduler.want(room, bytes([room]), rows=4, page_count=4)
        scheduler.requests()
        assert piece.pages == [0, 1, 2, 3]
        scheduler.release(room)
