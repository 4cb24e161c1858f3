"""Seeded random traffic through each scheduler, against a simulated memory that shows who wrote what."""

import random

import pytest

from common.scheduling.blocks import BLOCK_TOKENS, BlockPool
from common.scheduling.prefix import BlockKeys, check_layout, media_span
from decode_node.scheduler import DecodeScheduler, Sequence
from encode_node.scheduler import BATCH_ROWS, EncodeScheduler
from prefill_node.prompt import Piece, Prompt
from prefill_node.scheduler import PrefillScheduler

seeds = pytest.mark.parametrize("seed", range(25))


def slot(blocks, position):
    return blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS


def make_prompt(number, tokens, pieces=()):
    media_spans = [media_span(piece.key, each.start, each.stop, None) for piece in pieces for each in piece.ranges]
    return Prompt(number, number, tokens, list(pieces), BlockKeys(b"", media_spans).extend(tokens))


def random_prompt(rng, number):
    tokens = [0] * rng.randint(40, 90) + [rng.randint(1, 2)] * rng.randint(1, 20)
    return make_prompt(number, tokens, [Piece(rng.choice([b"cat", b"dog"]), [range(10, 37)])])


def history(prompt, position):
    """All that a token's KV depends on."""
    return tuple(prompt.tokens[: position + 1]), prompt.pieces[0].key if position >= 10 else None


@seeds
def test_prefill_computes_every_prompt_on_its_own_history(seed):
    rng = random.Random(seed)
    budget = rng.randint(1, 64)
    scheduler, memory = PrefillScheduler(BlockPool(16), BlockPool(3), budget), {}
    arrivals, live, hits = [random_prompt(rng, number) for number in range(30)], [], 0
    for _ in range(20_000):
        if arrivals and rng.random() < 0.3:
            live.append(arrivals.pop(0))
            scheduler.add(live[-1])
        hits += sum(prompt.computed for prompt in scheduler.admit())
        for prompt in scheduler.running:
            for piece in prompt.missing():
                piece.arrived = rng.random() < 0.3
        chunks = scheduler.plan()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= budget
        if live and rng.random() < 0.03:  # a cancel, and whatever it admits, in the middle of the step
            scheduler.release(live.pop(rng.randrange(len(live))))
            scheduler.admit()
        for chunk in chunks:
            prompt = chunk.prompt
            assert prompt.pieces[0].arrived or not list(prompt.pieces[0].within(chunk.start, chunk.end))
            assert prompt.pieces[0].pages or not list(prompt.pieces[0].within(chunk.start, chunk.end))
            assert all(memory[slot(prompt.blocks, p)] == history(prompt, p) for p in range(chunk.start))
            written = {slot(prompt.blocks, p): history(prompt, p) for p in range(chunk.start, chunk.end)}
            others = {block for other in scheduler.running if other is not prompt for block in other.blocks}
            assert not others & {block for block, _ in written}
            memory |= written
        for chunk in scheduler.apply(chunks):
            if chunk.is_last:
                scheduler.release(chunk.prompt)
                live.remove(chunk.prompt)
        if not arrivals and not live:
            break
    assert not arrivals and not live and hits > 0
    assert scheduler.pool.used == scheduler.embeddings.used == 0


def test_prefill_runs_as_far_as_embeddings_have_arrived():
    pieces = [Piece(b"a", [range(4, 20)]), Piece(b"b", [range(22, 38)])]
    scheduler = PrefillScheduler(BlockPool(8), BlockPool(2), 100)
    scheduler.add(make_prompt(1, [0] * 40, pieces))
    scheduler.admit()
    pieces[0].arrived = True
    assert [(chunk.start, chunk.end) for chunk in scheduler.apply(scheduler.plan())] == [(0, 22)]
    assert scheduler.plan() == []


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = PrefillScheduler(BlockPool(100), BlockPool(0), 64)
    scheduler.add(make_prompt(1, [1] * 1000))
    scheduler.add(make_prompt(2, [2] * 20))
    scheduler.admit()
    assert {chunk.prompt.attempt: chunk.end for chunk in scheduler.plan()} == {1: 44, 2: 20}


@pytest.mark.parametrize("ranges", [[range(3, 3)], [range(-1, 2)], [range(5, 11)], [range(0, 4), range(3, 6)]])
def test_bad_offsets_are_refused(ranges):
    with pytest.raises(ValueError, match="offsets"):
        check_layout(ranges, 10)


@seeds
def test_decode_finishes_everything_in_a_small_pool_on_its_own_history(seed):
    rng = random.Random(seed)
    scheduler, memory = DecodeScheduler(BlockPool(10), max_batch=4), {}
    live, local, preemptions, hits = {}, set(), 0, 0

    def submit(number, tokens, final_length):
        live[number] = Sequence(number, number, list(tokens), len(tokens), final_length, has_kv=rng.random() < 0.3)
        (local.add if live[number].has_kv else local.discard)(number)
        scheduler.add(live[number])

    def write(sequence, end):
        blocks = {sequence.blocks[p // BLOCK_TOKENS] for p in range(sequence.computed, end)}
        assert not any(blocks & set(other.blocks) for other in scheduler.running if other is not sequence)
        memory.update({slot(sequence.blocks, p): sequence.tokens[: p + 1] for p in range(sequence.computed, end)})

    def append(sequence):
        sequence.tokens.append(sequence.attempt % 2)
        if len(sequence.tokens) == sequence.final_length:
            scheduler.release(live.pop(sequence.attempt))

    def transfer():
        cached = sum(sequence.computed for sequence in scheduler.admit())
        for sequence in list(scheduler.running):
            if not sequence.has_kv and rng.random() < 0.5:
                write(sequence, sequence.prefilled)
                scheduler.receive(sequence)
            if sequence.attempt not in local and not sequence.is_streaming and rng.random() < 0.5:
                append(sequence)
        return cached

    for number in range(20):
        submit(number, [rng.randrange(2)] * rng.randint(1, 40), rng.randint(60, 160))
    for _ in range(5000):
        hits += transfer()
        batch, preempted = scheduler.plan(prefill_budget=7)
        prompt_tokens = sum(sequence.step_tokens for sequence in batch if not sequence.is_streaming)
        assert len(scheduler.running) <= 4 and (prompt_tokens <= 7 or not any(each.is_streaming for each in batch))
        for sequence in preempted:
            assert all(other.arrival_ns < sequence.arrival_ns for other in batch if other.is_streaming)
            submit(sequence.attempt, sequence.tokens, sequence.final_length)
            preemptions += 1
        if batch and rng.random() < 0.005:
            scheduler.release(live.pop(rng.choice(batch).attempt))
            transfer()
        for sequence in batch:
            write(sequence, end := sequence.computed + sequence.step_tokens)
            assert all(memory[slot(sequence.blocks, p)] == sequence.tokens[: p + 1] for p in range(end))
        for sequence in scheduler.apply():
            if sequence.computed == len(sequence.tokens):
                append(sequence)
        if not live:
            break
    assert not live and preemptions > 0 and hits > 0
    assert scheduler.pool.used == 0


def test_beside_a_stream_a_prompt_gets_fewer_tokens_the_longer_its_context():
    scheduler, chunks = DecodeScheduler(BlockPool(100), max_batch=4, doubling_tokens=100), []
    scheduler.add(Sequence(0, 0, [1, 1], 1, 50, has_kv=True))
    scheduler.add(prompt := Sequence(1, 1, [2] * 400, 400, 401, has_kv=True))
    stream, _ = scheduler.admit()
    while prompt.computed < 300:
        scheduler.plan(prefill_budget=100)
        chunks.append(prompt.step_tokens)
        scheduler.apply()
        stream.tokens += [1] * (stream.computed == len(stream.tokens))
    assert chunks == [100, 50, 40, 35, 31, 29, 26]
    scheduler.release(stream)
    assert scheduler.plan(prefill_budget=100) == ([prompt], []) and prompt.step_tokens == 89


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
    scheduler, batches = EncodeScheduler(pages=8, batch=8), []
    for room, rows in enumerate([BATCH_ROWS + 1, BATCH_ROWS - 1, 1, 1]):
        scheduler.want(room, bytes([room]), rows, 1).features = "pixels"
    scheduler.requests()
    while batch := scheduler.plan():
        batches.append([room for piece in batch for room in scheduler.apply(piece, True)])
    assert batches == [[0], [1, 2], [3]]
