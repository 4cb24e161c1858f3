"""A node's producer, joined to its pool and its socket."""

import asyncio
from collections.abc import Callable, Sequence

from common.transfer.arena import memory_domain
from common.transfer.messages import Ask, Part, RoomMessage, Transport
from common.transfer.pages import Pages
from common.transfer.producer import Producer
from common.wire import Frame

_PART_BYTES = 4 << 20  # a consumer copies a part on its event loop


def choose_transport(ours: Transport, theirs: Transport, can_share: bool) -> Transport:
    """The transport for a pair of peers. Raises ValueError rather than override an operator's choice."""
    named = {ours, theirs} - {Transport.AUTO}
    if len(named) > 1:
        raise ValueError(f"one peer has --transport {ours} and the other {theirs}")
    if Transport.SHM in named and not can_share:
        raise ValueError("--transport shm is set, but the peers do not share memory")
    return named.pop() if named else Transport.SHM if can_share else Transport.TCP


class Outbox:
    def __init__(
        self,
        pool: Pages,
        transport: Transport,
        send: Callable[[bytes, RoomMessage, Sequence[Frame]], None],
        on_closed: Callable[[int, str | None], None],
        on_transport: Callable[[Transport], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        self._pool = pool
        self._transport = transport
        self._send = send
        self._on_transport = on_transport
        self._transports: dict[bytes, Transport] = {}

        def report_later(room: int, failure: str | None) -> None:
            loop.call_soon(on_closed, room, failure)  # the role may be in the middle of opening the room

        self.rooms = Producer(self._deliver, report_later)

    def receive(self, peer: bytes, message: RoomMessage) -> None:
        if isinstance(message, Ask):
            can_share = self._pool.arena is not None and message.memory_domain == memory_domain()
            try:
                self._transports[peer] = choose_transport(self._transport, message.transport, can_share)
            except ValueError as error:
                self.rooms.abort(message.room, str(error))
        self.rooms.receive(peer, message)

    def peer_lost(self, peer: bytes) -> None:
        self.rooms.peer_lost(peer)
        self._transports.pop(peer, None)

    def _deliver(self, peer: bytes, message: RoomMessage) -> None:
        if not isinstance(message, Part):
            self._send(peer, message, ())
            return
        pool, transport = self._pool, self._transports[peer]
        self._on_transport(transport)
        arena = pool.arena if transport is Transport.SHM else None
        step = max(1, _PART_BYTES // pool.page_bytes)
        for start in range(0, max(len(message.pages), 1), step):
            pages = message.pages[start : start + step]
            last = message.last and start + step >= len(message.pages)
            frames = [] if arena else [pool.read(page) for page in pages]
            self._send(peer, Part(message.room, pages, last, pool.layout, arena), frames)
