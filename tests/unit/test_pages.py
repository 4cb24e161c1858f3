"""Copies between pools: how many calls they take on a device, and what happens when a pool cannot be opened."""

import asyncio
import os
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.rpc.address import Address, reserve_port
from common.rpc.listener import Listener
from common.rpc.rooms import RoomMessage, Ticket, Transport
from common.scheduling.blocks import BlockPool
from common.transfer import pages as pages_module
from common.transfer.inbox import Destination, Inbox
from common.transfer.outbox import Outbox
from common.transfer.pages import Pages, copy_pages, runs
from common.transfer.transports import Transports
from support.devices import ON_GPU
from support.operators import Operators

CPU, META = torch.device("cpu"), torch.device("meta")
BLOCKS = 6000
BLOCK_BYTES = 36 * 2 * 16 * 8 * 128 * 2  # of Qwen3-VL-8B


@pytest.fixture(scope="module")
def late_handoffs():
    """The blocks on both sides, for the last of many prompts. Streams meanwhile grow by one block at a time."""
    rng, prefill, decode = random.Random(0), BlockPool(BLOCKS), BlockPool(BLOCKS)
    streams, handoffs = [], []

    def finish(pool, blocks):
        for block in blocks[:-1]:
            pool.publish(block, rng.randbytes(8))
        pool.release(blocks)

    for _ in range(400):
        count = rng.randint(12, 500)
        handoffs.append((prefill.take(count), decode.take(count)))
        finish(prefill, handoffs[-1][0])
        streams.append(list(handoffs[-1][1]))
        for blocks in streams:
            blocks += decode.take(1)
        if len(streams) > 8:
            finish(decode, streams.pop(rng.randrange(len(streams))))
    return handoffs[-20:]


def test_a_full_cache_still_gives_a_prompt_runs_of_blocks(late_handoffs):
    for sources, _ in late_handoffs:
        assert len(list(runs(sources))) <= 2 + len(sources) / 8


def test_a_handoff_between_full_caches_is_a_few_large_copies(late_handoffs):
    source, target = Pages(BLOCKS, BLOCK_BYTES, META), Pages(BLOCKS, BLOCK_BYTES, META)
    with Operators() as operators:
        for sources, targets in late_handoffs:
            target.write(targets, source.data, sources)
    stretches = sum(len(list(runs(*handoff))) for handoff in late_handoffs)
    assert operators.count("copy_", "index_select", "index_copy_") < stretches / 5


_STRETCHES = st.permutations([range(0, 1), range(1, 3), range(3, 4), range(4, 14), range(14, 15), range(15, 20)])


@given(_STRETCHES, _STRETCHES, st.integers(1, 20))
def test_every_page_reaches_its_target_and_no_other(ours, theirs, count):
    sources, targets = ([page for stretch in side for page in stretch][:count] for side in (ours, theirs))
    source, target = torch.randint(1, 256, (20, 16), dtype=torch.uint8), torch.zeros(20, 16, dtype=torch.uint8)
    expected = target.index_put((torch.tensor(targets),), source[sources])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages_module, "STAGING_BYTES", 7 * 16)
        copy_pages(source, sources, target, targets)
    assert torch.equal(target, expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=ON_GPU)])
def test_scattered_pages_move_between_pools_and_through_the_host(device):
    rng, device = random.Random(0), torch.device(device)
    sources, targets = ([*range(40), *rng.sample(range(40, 100), 50)] for _ in range(2))
    source, on_host = Pages(100, 1 << 20, device), Pages(100, 1 << 20, CPU)
    source.data[:] = on_host.data.random_(1, 256)
    direct, mapped, framed = (Pages(100, 1 << 20, device) for _ in range(3))
    direct.data.sum().item()  # the side stream does not wait for the pools' zeroing
    direct.write(targets, source.data, sources).wait()
    mapped.write(targets, on_host.data.numpy(), sources).wait()
    frames = [torch.frombuffer(frame, dtype=torch.uint8).numpy() for frame in source.read(sources)]
    framed.write_each(targets, frames).wait()
    for pool in (direct, mapped, framed):
        assert torch.equal(pool.data[targets], source.data[sources])


async def pull_from_a_closed_arena(producer_setting, consumer_setting):
    """Two rooms at once, of which one is still being offered, and then a third."""
    loop, address = asyncio.get_running_loop(), Address("127.0.0.1", reserve_port())
    source, target = Pages(8, 64, CPU, shared=True), Pages(8, 64, CPU)
    source.data[:] = torch.arange(1, 9)[:, None]
    with open(os.devnull) as other:  # noqa: ASYNC230, PTH123
        os.dup2(other.fileno(), source.arena.descriptor)
    producer, consumer = (Transports(each, address.host, CPU) for each in (producer_setting, consumer_setting))
    heard = []

    def receive(peer, message, _):
        if isinstance(message, RoomMessage):
            heard.append(type(message).__name__)
            outbox.receive(peer, message)

    def pull(room, pages, skipped=0):
        closed = loop.create_future()
        inbox.pull(Ticket(*address, room), Destination(target, pages, closed.set_result, skipped=skipped))
        return closed

    listener = Listener(address, receive, lambda _: None)
    outbox, inbox = Outbox(source, producer, listener.send, lambda *_: None), Inbox(consumer)
    for room, pages, last in ((1, [0, 1, 2], True), (2, [3, 4], False), (3, [6, 7], True)):
        outbox.rooms.open(room)
        outbox.rooms.offer(room, pages, last)
    first, second = pull(1, [1, 2], skipped=1), pull(2, [3, 4, 5])
    failures = [await first]
    outbox.rooms.offer(2, [5], last=True)
    failures += [await second, await pull(3, [6, 7])]
    listener.close()
    return failures, target.data[:, 0].tolist(), heard, producer, consumer


def test_a_pool_that_cannot_be_opened_is_tried_once_and_its_rooms_come_over_tcp():
    failures, pages, heard, producer, consumer = asyncio.run(pull_from_a_closed_arena(Transport.AUTO, Transport.AUTO))
    assert (failures, pages) == ([None] * 3, [0, 2, 3, 4, 5, 6, 7, 8])
    assert heard.count("Unreadable") == 1 and producer.used == consumer.used == {Transport.TCP}
    assert [fallback.partition(":")[0] for fallback in producer.fallbacks] == ["tcp instead of shm"]


@pytest.mark.parametrize("settings", [(Transport.SHM, Transport.AUTO), (Transport.AUTO, Transport.SHM)])
def test_a_named_transport_that_cannot_be_opened_says_what_to_do(settings):
    failures, pages, *_ = asyncio.run(pull_from_a_closed_arena(*settings))
    assert all("--transport auto" in failure for failure in failures) and not any(pages)
