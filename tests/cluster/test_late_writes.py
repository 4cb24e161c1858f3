"""A NIXL read cannot be called back, so its pages must stay out of use until it has ended."""

import asyncio
import os
import signal
from contextlib import ExitStack

import pytest
import torch

from common import wire
from common.identity import Features, piece_key
from common.rpc import protocol
from common.rpc.address import Address
from common.rpc.rooms import Ticket, Transport, new_room
from common.transfer.embeddings import EmbeddingPool
from common.transfer.inbox import Destination, Inbox
from common.transfer.transports import Transports
from support import tiny
from support.cluster import PATIENT, Cluster, frozen
from support.session import session

CPU = torch.device("cpu")


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_pages_are_kept_while_a_frozen_producer_may_still_fill_them(tiny_vlm, ending, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp")  # on one host, UCX would read a frozen process's memory without its help

    async def pull_from(node, link):
        pool, transports = EmbeddingPool(6, 72, torch.float32, CPU), Transports(Transport.NIXL, "127.0.0.1", CPU)
        transports.register(pool)
        inbox, tile = Inbox(transports, PATIENT), wire.Tensor("uint8", [3, 96, 96], os.urandom(3 * 96**2))
        first, second = (Ticket(*Address.parse(node["address"]), new_room()) for _ in range(2))
        key, closed, settled = (
            piece_key(link.model, wire.Modality.IMAGE, Features(tile)),
            asyncio.Queue(),
            asyncio.Event(),
        )
        link.exchange(protocol.Offer(1, link.model, key, tiny.ROWS, first.bootstrap_room))
        link.send_features(1, first, tile)
        inbox.pull(first, Destination(pool, [0, 1, 2], closed.put_nowait))
        assert await closed.get() is None
        with ExitStack() as freeze:
            begun, read = asyncio.Event(), transports.nixl.read

            def read_from_frozen(*arguments):
                freeze.enter_context(frozen(node))
                begun.set()
                return read(*arguments)

            monkeypatch.setattr(transports.nixl, "read", read_from_frozen)
            link.send(protocol.Offer(2, link.model, key, tiny.ROWS, second.bootstrap_room))
            inbox.pull(second, Destination(pool, [3, 4, 5], closed.put_nowait, settled.set))
            await asyncio.wait_for(begun.wait(), 60)
            inbox.leave(second.bootstrap_room, "cancelled")
            for _ in range(100):  # turns of the loop, in which the inbox polls the read
                await asyncio.sleep(0.001)
            assert not settled.is_set() and not pool.data[3:].any()
            os.kill(node["pid"], ending)
        await asyncio.wait_for(settled.wait(), 60)
        assert closed.empty() and bool(pool.data[3:].any()) == (ending == signal.SIGCONT)

    with Cluster(tiny_vlm) as cluster:
        cluster.start_roles([("encode", "--dtype", "float32", "--device", "cpu", "--transport", "nixl")])
        with session(cluster.node("encode")) as link:
            asyncio.run(pull_from(cluster.node("encode"), link))
