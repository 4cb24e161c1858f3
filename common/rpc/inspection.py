"""Asks another process for its state and metrics: a router its nodes, and a node its child processes."""

import asyncio
from collections.abc import Iterable

from common.rpc.address import Address
from common.rpc.link import Link
from common.rpc.peer_policy import PeerPolicy
from common.rpc.protocol import Inspect, Inspection, Message

_PATIENCE_S = 2
_AT_ONCE = 64


async def inspect(addresses: Iterable[Address], peer_policy: PeerPolicy) -> list[Inspection | None]:
    """None for each that does not answer in time, so that a frozen process does not fail the others' scrape."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def one(address: Address) -> Inspection | None:
        async with slots:
            replies = asyncio.Queue[Message | None]()
            link = Link(
                address,
                lambda reply, _: replies.put_nowait(reply),
                lambda _: replies.put_nowait(None),
                peer_policy=peer_policy,
            )
            try:
                link.send(Inspect())
                reply = await asyncio.wait_for(replies.get(), _PATIENCE_S)
                return reply if isinstance(reply, Inspection) else None
            except TimeoutError:
                return None
            finally:
                link.close()

    return await asyncio.gather(*map(one, addresses))
