"""A node's consumers, one for each producer that it pulls from, and the copies that they have running."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from zmq import ZMQError

from common.device.copies import Copy
from common.rpc.address import Address
from common.rpc.link import Link
from common.rpc.peer_policy import DEFAULT_POLICY, PeerPolicy
from common.rpc.protocol import Message
from common.rpc.rooms import Ask, Part, RoomMessage, Ticket, Unreadable
from common.transfer.consumer import Consumer
from common.transfer.pages import Pages
from common.transfer.reader import Reader
from common.transfer.transports import Transports

log = logging.getLogger(__name__)

_SPIN_S = 0.05  # after that, a copy is waiting for a slow or frozen peer
_POLL_S = 0.001
_KEPT_SOURCES, _IDLE_S = 32, 10  # or in a large fleet every node would exchange heartbeats with hundreds

OnClosed = Callable[[str | None], None]


@dataclass(frozen=True)
class Destination:
    pool: Pages | None
    """None if the data moves some other way. Then call `Inbox.landed` when it is there."""
    pages: list[int]
    on_closed: OnClosed
    """Gets the reason for failure, or None when the pages are good. It is not called after `leave`."""
    on_settled: Callable[[], None] = lambda: None
    """Is called once, however the pull ends, when no write can land any more. Until then keep the pages."""
    skipped: int = 0
    """So many of the room's first pages are not wanted."""


@dataclass
class _Source:
    consumer: Consumer
    reader: Reader
    link: Link | None
    pulls: int = 0
    used_s: float = 0
    unreadable: set[type] = field(default_factory=set)
    """The kinds of handle that could not be opened."""


@dataclass(eq=False)
class _Pull:
    room: int
    source: _Source
    destination: Destination
    copies: int = 0
    is_over: bool = False


class Inbox:
    def __init__(self, transports: Transports, peer_policy: PeerPolicy = DEFAULT_POLICY) -> None:
        self._peer_policy = peer_policy
        self._transports = transports
        self._loop = asyncio.get_running_loop()
        self._sources: dict[Address, _Source] = {}
        self._pulls: dict[int, _Pull] = {}
        self._running: list[tuple[_Pull, Copy]] = []
        self._spin_until_s = 0.0

    def __len__(self) -> int:
        return len(self._pulls)

    def pull(self, ticket: Ticket, destination: Destination) -> None:
        """If this raises ValueError, the destination has settled, and `on_closed` is not called."""
        address, room = Address(ticket.bootstrap_host, ticket.bootstrap_port), ticket.bootstrap_room
        if room in self._pulls:
            destination.on_settled()
            raise ValueError(f"room {room} is in use")
        if address not in self._sources:
            self._hang_up_on_idle()
            link = self._dial(address)
            consumer = Consumer(link.send if link else lambda _: None, self._close_later)
            self._sources[address] = _Source(consumer, Reader(self._transports), link)
        source = self._sources[address]
        source.pulls += 1
        self._pulls[room] = _Pull(room, source, destination)
        copies = 0 if destination.pool else 1
        source.consumer.ask(
            Ask(room, self._transports.capabilities, destination.skipped), len(destination.pages), copies
        )

    def landed(self, room: int) -> None:
        if pull := self._pulls.get(room):
            pull.source.consumer.landed(room)

    def leave(self, room: int, reason: str) -> None:
        if (pull := self._pulls.get(room)) and not pull.is_over:
            pull.source.consumer.leave(room, reason)
            self._end(pull)

    def _dial(self, address: Address) -> Link | None:
        """An address that may not be dialled fails like one that cannot be reached, so the router tries other nodes."""
        on_message, on_lost = partial(self._receive, address), partial(self._lose, address)
        try:
            self._peer_policy.check_peer(address.host)
            return Link(address, on_message, on_lost, peer_policy=self._peer_policy)
        except (ValueError, ZMQError) as error:  # the second when this process has no descriptor left
            self._loop.call_soon(on_lost, f"was not dialled: {error}")
            return None

    def _hang_up_on_idle(self) -> None:
        oldest = sorted(self._sources.items(), key=lambda item: item[1].used_s)[:-_KEPT_SOURCES]
        for address, source in oldest:
            if source.link and not source.pulls and source.used_s < time.monotonic() - _IDLE_S:
                source.link.close()
                self._lose(address, "was idle")

    def _receive(self, address: Address, message: Message, frames: list[memoryview]) -> None:
        if isinstance(message, Part) and self._will_be_resent(address, message):
            return
        if isinstance(message, RoomMessage):
            self._sources[address].consumer.receive(message, partial(self._copy, frames))

    def _will_be_resent(self, address: Address, part: Part) -> bool:
        """Tells the producer, once, if its pool cannot be opened. It then starts all our rooms again."""
        source, pull, descriptor = self._sources[address], self._pulls.get(part.room), part.descriptor
        if not (pull and pull.destination.pool and source.link and descriptor and descriptor.has_fallback):
            return False
        if (kind := type(descriptor.handle)) not in source.unreadable:
            try:
                with suppress(ValueError):  # the copy raises it again, and fails the room
                    source.reader.open(descriptor, pull.destination.pool)
            except OSError as error:
                log.warning("cannot open the pool of %s, and asking for another transport: %s", address, error)
                source.unreadable.add(kind)
                source.link.send(Unreadable(part.room))
        return kind in source.unreadable

    def _copy(self, frames: list[memoryview], part: Part, first: int) -> bool:
        pull = self._pulls[part.room]
        pool, targets = pull.destination.pool, pull.destination.pages[first : first + len(part.pages)]
        if not pool or not targets:
            return True
        copy = pull.source.reader.copy(part, frames, pool, targets)
        if copy.is_done():
            return True
        if not self._running:
            self._loop.call_soon(self._poll)
        pull.copies += 1
        self._running.append((pull, copy))
        self._spin_until_s = time.monotonic() + _SPIN_S
        return False

    def _poll(self) -> None:
        self._running = [(pull, copy) for pull, copy in self._running if not self._has_ended(pull, copy)]
        if self._running and time.monotonic() < self._spin_until_s:
            self._loop.call_soon(self._poll)
        elif self._running:
            self._loop.call_later(_POLL_S, self._poll)

    def _has_ended(self, pull: _Pull, copy: Copy) -> bool:
        try:
            if not copy.is_done():
                return False
            pull.source.consumer.landed(pull.room)
        except OSError as error:
            pull.source.consumer.leave(pull.room, str(error))
        pull.copies -= 1
        self._settle(pull)
        return True

    def _lose(self, address: Address, reason: str) -> None:
        source = self._sources.pop(address)
        source.reader.close()
        source.consumer.producer_lost(f"the producer at {address} {reason}")

    def _close_later(self, room: int, failure: str | None) -> None:
        self._loop.call_soon(self._close, self._pulls[room], failure)

    def _close(self, pull: _Pull, failure: str | None) -> None:
        if not pull.is_over:
            self._end(pull)
            pull.destination.on_closed(failure)

    def _end(self, pull: _Pull) -> None:
        pull.is_over = True
        self._settle(pull)

    def _settle(self, pull: _Pull) -> None:
        if pull.is_over and not pull.copies:
            del self._pulls[pull.room]
            pull.source.pulls -= 1
            pull.source.used_s = time.monotonic()
            pull.destination.on_settled()
