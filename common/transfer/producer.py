"""The producer's side of the rendezvous, without I/O."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from common.rpc.rooms import Ask, Confirm, Fail, Part, RoomMessage
from common.transfer.states import OutOfTurnError, RoomState, advance


@dataclass
class _Room:
    expected: int | None = None
    """How many consumers must confirm. None while they have come before the producer."""
    consumers: dict[bytes, RoomState] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    asks: dict[bytes, Ask] = field(default_factory=dict)
    to_skip: dict[bytes, int] = field(default_factory=dict)


class Producer:
    """Rooms by number. For each room that was opened, `on_closed` is called exactly once.

    Its arguments are the room and the reason for failure, or None. Until then the pages that were offered
    must stay as they are.
    """

    def __init__(
        self,
        send: Callable[[bytes, RoomMessage], None],
        on_closed: Callable[[int, str | None], None],
        max_rooms: int = 65_536,
    ) -> None:
        self._send = send
        self._on_closed = on_closed
        self._max_rooms = max_rooms
        self._rooms: dict[int, _Room] = {}
        self._closed: OrderedDict[int, str] = OrderedDict()  # the latest ones, to answer late peers

    def __len__(self) -> int:
        return len(self._rooms)

    def open(self, number: int, consumers: int = 1) -> None:
        if number in self._closed:
            self._on_closed(number, self._closed[number])
            return
        room = self._rooms.setdefault(number, _Room())
        if room.expected is not None:
            raise ValueError(f"room {number} is open already")
        room.expected = consumers
        if len(room.consumers) > consumers:
            self.abort(number, "more consumers came than were expected")

    def offer(self, number: int, pages: list[int], last: bool) -> None:
        if room := self._rooms.get(number):
            room.parts.append(Part(number, pages, last))
            for peer in room.consumers:
                self._send_part(room, peer, room.parts[-1])

    def abort(self, number: int, reason: str) -> None:
        """Fail the room for every consumer that has not finished, including those yet to come."""
        if number not in self._closed:
            self._close(number, reason)

    def receive(self, peer: bytes, message: RoomMessage) -> None:
        number = message.room
        if isinstance(message, Fail):
            self.abort(number, message.reason)
        elif refusal := self._refusal(peer, message):
            self._send(peer, Fail(number, refusal))
        else:
            try:
                self._advance(self._rooms.setdefault(number, _Room()), peer, message)
            except OutOfTurnError as error:
                self.abort(number, str(error))

    def resend(self, peer: bytes) -> None:
        """Start again with every room of which this consumer has not acknowledged the parts."""
        for room in self._rooms.values():
            if room.consumers.get(peer) in (RoomState.ASKED, RoomState.OFFERED):
                room.consumers[peer] = RoomState.IDLE
                self._advance(room, peer, room.asks[peer])

    def peer_lost(self, peer: bytes) -> None:
        for number, room in list(self._rooms.items()):
            if room.consumers.get(peer, RoomState.DONE) is not RoomState.DONE:
                self.abort(number, "the consumer was lost")

    def _refusal(self, peer: bytes, message: RoomMessage) -> str | None:
        if message.room in self._closed:
            return self._closed[message.room]
        room = self._rooms.get(message.room)
        if room and peer in room.consumers:
            return None
        if not isinstance(message, Ask):
            return "the room was never asked for"
        if room is None and len(self._rooms) >= self._max_rooms:
            return "the producer has too many rooms open"
        if room and len(room.consumers) == room.expected:
            return "the room has all its consumers"
        return None

    def _advance(self, room: _Room, peer: bytes, message: RoomMessage) -> None:
        if isinstance(message, Part | Confirm):
            raise OutOfTurnError(f"a consumer sent {type(message).__name__}")
        room.consumers[peer] = advance(room.consumers.get(peer, RoomState.IDLE), message)
        if isinstance(message, Ask):
            room.asks[peer], room.to_skip[peer] = message, message.skipped
            for part in room.parts:
                self._send_part(room, peer, part)
            return
        self._tell(room, peer, Confirm(message.room))
        if sum(state is RoomState.DONE for state in room.consumers.values()) == room.expected:
            self._close(message.room, None)

    def _send_part(self, room: _Room, peer: bytes, part: Part) -> None:
        skipped = min(room.to_skip[peer], len(part.pages))
        room.to_skip[peer] -= skipped
        if part.last or skipped < len(part.pages):
            self._tell(room, peer, Part(part.room, part.pages[skipped:], part.last))

    def _tell(self, room: _Room, peer: bytes, message: RoomMessage) -> None:
        room.consumers[peer] = advance(room.consumers[peer], message)
        self._send(peer, message)

    def _close(self, number: int, failure: str | None) -> None:
        room = self._rooms.pop(number, _Room())
        self._closed[number] = reason = failure or "the room was used already"
        if len(self._closed) > self._max_rooms:
            self._closed.popitem(last=False)
        for peer, state in room.consumers.items():
            if state is not RoomState.DONE:
                self._tell(room, peer, Fail(number, reason))
        if room.expected is not None:
            self._on_closed(number, failure)
