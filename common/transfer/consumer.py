"""The consumer's side of the rendezvous, without I/O."""

from collections.abc import Callable
from dataclasses import dataclass

from common.rpc.rooms import Ack, Ask, Fail, Part, RoomMessage
from common.transfer.states import OutOfTurnError, RoomState, advance

Send = Callable[[RoomMessage], None]


@dataclass
class _Pull:
    pages: int
    copies: int
    """Those that are still running."""
    copied: int = 0
    state: RoomState = RoomState.IDLE


class Consumer:
    """The rooms being pulled from one producer.

    For each, `on_closed` is called exactly once with the room and the reason for failure, or None. Only
    then may the copy be used: a producer that gave the room up may have reused the pages in mid-copy.
    """

    def __init__(self, send: Send, on_closed: Callable[[int, str | None], None]) -> None:
        self._send = send
        self._on_closed = on_closed
        self._pulls: dict[int, _Pull] = {}

    def __len__(self) -> int:
        return len(self._pulls)

    def ask(self, ask: Ask, pages: int, copies: int = 0) -> None:
        self._pulls[ask.room] = pull = _Pull(pages, copies)
        self._tell(pull, ask)

    def receive(self, message: RoomMessage, copy: Callable[[Part, int], bool]) -> None:
        """`copy` stores a part from the given page on, or raises ValueError or OSError.

        If it returns False the copy is still running, and `landed` must follow.
        """
        pull = self._pulls.get(message.room)
        if pull is None:
            return  # we left, and the destination may have a new owner
        try:
            if isinstance(message, Ask | Ack):
                raise OutOfTurnError(f"the producer sent {type(message).__name__}")
            state = advance(pull.state, message)
            if isinstance(message, Part):
                end = pull.copied + len(message.pages)
                if end > pull.pages or (message.last and end < pull.pages):
                    raise ValueError(f"expected {pull.pages} pages, but the producer has {end}")
                pull.copies += not copy(message, pull.copied)
                pull.copied = end
        except (OutOfTurnError, ValueError, OSError) as error:
            self.leave(message.room, str(error))
            return
        pull.state = state
        self._acknowledge(message.room, pull)
        if state in (RoomState.DONE, RoomState.FAILED):
            self._close(message.room, message.reason if isinstance(message, Fail) else None)

    def landed(self, room: int) -> None:
        if pull := self._pulls.get(room):
            pull.copies -= 1
            self._acknowledge(room, pull)

    def leave(self, room: int, reason: str) -> None:
        if pull := self._pulls.get(room):
            self._tell(pull, Fail(room, reason))
            self._close(room, reason)

    def producer_lost(self, reason: str) -> None:
        for room in list(self._pulls):
            self._close(room, reason)

    def _acknowledge(self, room: int, pull: _Pull) -> None:
        if pull.state is RoomState.OFFERED and not pull.copies:
            self._tell(pull, Ack(room))

    def _tell(self, pull: _Pull, message: RoomMessage) -> None:
        pull.state = advance(pull.state, message)
        self._send(message)

    def _close(self, room: int, failure: str | None) -> None:
        del self._pulls[room]
        self._on_closed(room, failure)
