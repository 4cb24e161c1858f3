"""Bandwidth of a hand-off between two processes, beside that of the bare copy which it wraps.

A hand-off is timed from the consumer's `Ask` to the producer's `Confirm`. Every transfer takes the next stretch of a
pool that is larger than the processor's caches. Baseline and hand-off take turns, and the median of the rounds counts.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import statistics
import time
from importlib.util import find_spec

import numpy as np
import torch
import uvloop

from common.device.copies import finish_work
from common.rpc.address import Address
from common.rpc.listener import Listener
from common.rpc.rooms import Ask, RoomMessage, Ticket, Transport
from common.transfer.inbox import Destination, Inbox
from common.transfer.outbox import Outbox
from common.transfer.pages import Pages
from common.transfer.transports import Transports

HOST = "127.0.0.1"
MIB = 1 << 20
PAGE_BYTES, POOL_PAGES = MIB // 4, 2048
ROUND_BYTES = 1024 * MIB
TRANSPORTS = [Transport.SHM, *([Transport.NIXL] if find_spec("nixl") else []), Transport.TCP]
CASES = [(1 * MIB, 1), (1 * MIB, 16), (64 * MIB, 1)]  # size, and how many are in flight


def pages_of(room):
    """A room's number says which pages it holds, so that the producer needs no other message."""
    count = room % POOL_PAGES
    first = room // POOL_PAGES * count % POOL_PAGES
    return list(range(first, first + count))


def produce(transport, device, pipe):
    async def serve():
        def receive(peer, message, _):
            if isinstance(message, Ask):
                outbox.rooms.open(message.room)
                outbox.rooms.offer(message.room, pages_of(message.room), last=True)
            if isinstance(message, RoomMessage):
                outbox.receive(peer, message)

        pool, transports = Pages(POOL_PAGES, PAGE_BYTES, device, shared=True), Transports(transport, HOST, device)
        pool.data[:] = (torch.arange(POOL_PAGES, device=device) % 251 + 1)[:, None]
        finish_work(device)
        with Address(HOST, 0).listen() as probe:
            address = Address(HOST, probe.getsockname()[1])
        listener = Listener(address, receive, lambda peer: outbox.peer_lost(peer))
        outbox = Outbox(pool, transports, listener.send, lambda *_: None)
        pipe.send((address, outbox.nixl_handle))
        await asyncio.to_thread(pipe.recv)

    uvloop.run(serve())


def memcpy(pool):
    source = torch.ones_like(pool.data)

    async def copy(stretches, _):
        for pages in stretches:
            at = slice(pages[0], pages[-1] + 1)
            if pool.data.is_cpu:
                np.copyto(target_array[at], source_array[at])
            else:
                pool.data[at] = source[at]
        if pool.data.is_cuda:
            torch.cuda.synchronize()

    if pool.data.is_cpu:
        target_array, source_array = pool.data.numpy(), source.numpy()
    return copy


def bare_nixl(pool, handle):
    """With NIXL's own Python interface, an agent of its own, and one descriptor for a transfer."""
    import nixl

    agent = nixl.nixl_agent("bare", nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"]))
    kind, gpu = ("DRAM", 0) if pool.data.is_cpu else ("VRAM", pool.data.device.index)
    agent.register_memory(pool.data)
    peer = agent.add_remote_agent(handle.agent)

    def post(pages):
        start, size = pages[0] * PAGE_BYTES, len(pages) * PAGE_BYTES
        ends = [
            agent.get_xfer_descs([(base + start, size, gpu)], kind) for base in (pool.data.data_ptr(), handle.address)
        ]
        request = agent.initialize_xfer("READ", *ends, peer)
        agent.transfer(request)
        return request

    async def copy(stretches, in_flight):
        running = [post(pages) for pages in stretches[:in_flight]]
        for index, request in enumerate(running):
            while agent.check_xfer_state(request) == "PROC":
                pass
            agent.release_xfer_handle(request)
            running += map(post, stretches[index + in_flight : index + in_flight + 1])
            await asyncio.sleep(0)  # for the heartbeats

    return copy


async def hand_over(inbox, pool, address, rooms, in_flight):
    async def lane():
        for room in queue:
            closed = asyncio.get_running_loop().create_future()
            inbox.pull(Ticket(*address, room), Destination(pool, pages_of(room), closed.set_result))
            assert (failure := await closed) is None, failure

    queue = iter(rooms)
    await asyncio.gather(*(lane() for _ in range(in_flight)))


async def gib_per_s(work):
    start_s = time.perf_counter()
    await work
    return ROUND_BYTES / (time.perf_counter() - start_s) / 2**30


async def consume(transport, device, round_count, address, handle):
    pool, transports = Pages(POOL_PAGES, PAGE_BYTES, device), Transports(transport, HOST, device)
    transports.register(pool)
    inbox, serials = Inbox(transports), itertools.count()
    name, baseline = ("bare NIXL", bare_nixl(pool, handle)) if handle else ("memcpy", memcpy(pool))
    for size, in_flight in CASES:
        rounds = []
        for _ in range(round_count + 1):
            rooms = [next(serials) * POOL_PAGES + size // PAGE_BYTES for _ in range(ROUND_BYTES // size)]
            bare = await gib_per_s(baseline([pages_of(room) for room in rooms], in_flight))
            pool.data[:, -1] = 0
            finish_work(device)
            rounds.append((await gib_per_s(hand_over(inbox, pool, address, rooms, in_flight)), bare))
            assert pool.data[:, -1].tolist() == [page % 251 + 1 for page in range(POOL_PAGES)]
        ours, bare = map(statistics.median, zip(*rounds[1:], strict=True))
        print(
            f"| `{transport}` | {size // MIB} MiB | {in_flight} | {ours:.1f} | {name} {bare:.1f} | {ours / bare:.0%} |"
        )


def measure(device, transports, round_count):
    print("| Transport | Size | In flight | GiB/s | Baseline | Share |\n|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    for transport in transports:
        pipe, theirs = context.Pipe()
        producer = context.Process(target=produce, args=(transport, device, theirs), daemon=True)
        producer.start()
        theirs.close()
        uvloop.run(consume(transport, device, round_count, *pipe.recv()))
        pipe.send(None)
        producer.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda:N")
    parser.add_argument(
        "--transport", type=Transport, action="append", help="repeatable; default: all that are installed"
    )
    parser.add_argument("--rounds", type=int, default=7, help="after one that warms up")
    options = parser.parse_args()
    measure(options.device, options.transport or TRANSPORTS, options.rounds)
