"""Has every rank of a node on vLLM pull each embedding, and tells when all have it."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import zmq

from common.engine.vllm.rank_messages import Joined, Leave, Pull, Pulled, Settled, decoder
from common.rpc.channel import Channel, new_socket
from common.rpc.rooms import Ticket
from common.transfer.transports import Transports


@dataclass
class _Pull:
    on_closed: Callable[[str | None], None] | None
    on_settled: Callable[[], None]
    pulled: int = 0
    settled: int = 0


class Ranks:
    """As `Inbox`, for pools that lie in the ranks."""

    def __init__(self, count: int, transports: Transports) -> None:
        self.count = count
        self._transports = transports
        self._folder = tempfile.TemporaryDirectory(prefix="triptych-")  # which no other user can enter
        self.endpoint = f"ipc://{self._folder.name}/ranks"
        socket = new_socket(zmq.ROUTER, "")
        socket.sndhwm = 0  # the embedding pool bounds the pulls
        socket.bind(self.endpoint)
        self._channel = Channel(socket, self._receive)
        self._peers: list[bytes] = []
        self._pulls: dict[int, _Pull] = {}
        self.have_joined = asyncio.Event()

    def pull(
        self, ticket: Ticket, pages: list[int], on_closed: Callable[[str | None], None], on_settled: Callable[[], None]
    ) -> None:
        if ticket.bootstrap_room in self._pulls:
            raise ValueError(f"room {ticket.bootstrap_room} is in use")
        self._pulls[ticket.bootstrap_room] = _Pull(on_closed, on_settled)
        self._tell(Pull(ticket, pages))

    def leave(self, room: int, reason: str) -> None:
        if pull := self._pulls.get(room):
            pull.on_closed = None
            self._tell(Leave(room, reason))
            self._finish(room, pull)

    def _tell(self, message: msgspec.Struct) -> None:
        for peer in self._peers:
            self._channel.send([peer, msgspec.msgpack.encode(message)])

    def _receive(self, frames: list[memoryview]) -> None:
        message = decoder.decode(frames[1])
        if isinstance(message, Joined):
            self._join(bytes(frames[0]), message)
        elif isinstance(message, Pulled | Settled) and (pull := self._pulls.get(message.room)):
            if isinstance(message, Settled):
                pull.settled += 1
            else:
                self._note_pulled(pull, message)
            self._finish(message.room, pull)

    def _join(self, peer: bytes, message: Joined) -> None:
        self._peers.append(peer)
        for fallback in message.fallbacks:
            self._transports.note_fallback(fallback)
        if len(self._peers) == self.count:
            self._folder.cleanup()
            self.have_joined.set()

    def _note_pulled(self, pull: _Pull, message: Pulled) -> None:
        for transport in message.transports:
            self._transports.note_used(transport)
        pull.pulled += 1
        if pull.on_closed and (message.failure or pull.pulled == self.count):
            on_closed, pull.on_closed = pull.on_closed, None
            on_closed(message.failure)

    def _finish(self, room: int, pull: _Pull) -> None:
        if pull.on_closed is None and pull.settled == self.count and room in self._pulls:
            del self._pulls[room]
            pull.on_settled()
