"""A node's consumers, one for each producer that it pulls from."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from common.node.address import Address
from common.node.link import Link
from common.node.protocol import Message
from common.transfer.arena import map_arena, memory_domain
from common.transfer.consumer import Consumer
from common.transfer.messages import ArenaHandle, Ask, Part, RoomMessage, Ticket, Transport


@dataclass(frozen=True)
class Destination:
    pages: int
    page_bytes: int
    write: Callable[[int, memoryview, str], None]
    """Stores the nth page, given in the producer's layout. It is never called after `leave`."""
    on_closed: Callable[[str | None], None]
    """Gets the reason for failure, or None when the pages are good. It is not called after `leave`."""


@dataclass
class _Source:
    link: Link
    consumer: Consumer
    arena: tuple[ArenaHandle, memoryview] | None = None


class Inbox:
    def __init__(self, transport: Transport, on_transport: Callable[[Transport], None]) -> None:
        self._transport = transport
        self._on_transport = on_transport
        self._sources: dict[Address, _Source] = {}
        self._rooms: dict[int, tuple[_Source, Destination]] = {}

    def __len__(self) -> int:
        return len(self._rooms)

    def pull(self, ticket: Ticket, destination: Destination) -> None:
        address = Address(ticket.bootstrap_host, ticket.bootstrap_port)
        if ticket.bootstrap_room in self._rooms:
            raise ValueError(f"room {ticket.bootstrap_room} is in use")
        if address not in self._sources:
            link = Link(address, partial(self._receive, address), partial(self._lose, address))
            self._sources[address] = _Source(link, Consumer(link.send, self._close_later))
        source = self._sources[address]
        self._rooms[ticket.bootstrap_room] = source, destination
        source.consumer.ask(Ask(ticket.bootstrap_room, self._transport, memory_domain()), destination.pages)

    def leave(self, room: int, reason: str) -> None:
        if entry := self._rooms.pop(room, None):
            entry[0].consumer.leave(room, reason)

    def _receive(self, address: Address, message: Message, frames: list[memoryview]) -> None:
        if isinstance(message, RoomMessage):
            source = self._sources[address]
            source.consumer.receive(message, partial(self._copy, source, frames))

    def _copy(self, source: _Source, frames: list[memoryview], part: Part, first: int) -> None:
        destination = self._rooms[part.room][1]
        size = destination.page_bytes
        if part.arena:
            if source.arena is None or source.arena[0] != part.arena:
                source.arena = part.arena, map_arena(part.arena)
            frames = [source.arena[1][page * size : (page + 1) * size] for page in part.pages if page >= 0]
        if len(frames) != len(part.pages) or any(frame.nbytes != size for frame in frames):
            raise ValueError(f"the producer's pages do not have {size} bytes each")
        self._on_transport(Transport.SHM if part.arena else Transport.TCP)
        for index, frame in enumerate(frames, start=first):
            destination.write(index, frame, part.layout)

    def _lose(self, address: Address, reason: str) -> None:
        source = self._sources.pop(address)
        source.arena = None  # our mapping would keep a dead producer's pool in memory
        source.consumer.producer_lost(f"the producer at {address} {reason}")

    def _close_later(self, room: int, failure: str | None) -> None:
        asyncio.get_running_loop().call_soon(self._close, room, failure)

    def _close(self, room: int, failure: str | None) -> None:
        if entry := self._rooms.pop(room, None):
            entry[1].on_closed(failure)
