"""A node's one port, and the sessions that routers and consumers hold on it."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence

import msgspec
import zmq

from common.errors import StartupError
from common.rpc.address import Address
from common.rpc.channel import Channel, new_socket
from common.rpc.peer_policy import DEFAULT_POLICY, PeerPolicy
from common.rpc.protocol import HEARTBEAT_S, Hello, Message, Ping, Reset, read_message
from common.wire import Frame, WireError

log = logging.getLogger(__name__)

_SILENCE_FACTOR = 2.5  # a router that is given up loses all its work here, and it can be busy for longer than a node
_MAX_SESSIONS = 8192


class Listener:
    def __init__(
        self,
        address: Address,
        on_message: Callable[[bytes, Message, list[memoryview]], None],
        on_lost: Callable[[bytes], None],
        peer_policy: PeerPolicy = DEFAULT_POLICY,
    ) -> None:
        self._on_message = on_message
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._silent_beats: dict[bytes, int] = {}
        self._max_silent_beats = _SILENCE_FACTOR * peer_policy.silent_beats
        router = new_socket(zmq.ROUTER, address.host)
        router.router_mandatory = True  # or a full queue would drop messages silently
        peer_policy.guard(router)
        try:
            host = address.host if ":" in address.host else socket.gethostbyname(address.host)
            router.bind(f"tcp://{Address(host, address.port)}")
        except (OSError, zmq.ZMQError) as error:
            router.close()
            raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
        self._channel = Channel(router, self._receive)
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)

    def send(self, peer: bytes, message: msgspec.Struct, frames: Sequence[Frame] = ()) -> None:
        """A message that cannot be queued ends the session, so the peer never sees a gap."""
        if peer in self._silent_beats and not self._channel.send([peer, msgspec.msgpack.encode(message), *frames]):
            self._end(peer, "it could not be reached")

    def close(self) -> None:
        self._timer.cancel()
        self._channel.close()

    def _receive(self, frames: list[memoryview]) -> None:
        peer = bytes(frames[0])
        try:
            message = read_message(frames[1])
        except WireError as error:
            log.warning("refused a %s", ascii(str(error))[1:-1][:200])
            self._end(peer, str(error))  # the sender may be waiting for an answer to it
            return
        may_join = isinstance(message, Hello) and len(self._silent_beats) < _MAX_SESSIONS
        if peer not in self._silent_beats and not may_join:
            self._end(peer, "too many sessions" if isinstance(message, Hello) else "no such session")
            return
        self._silent_beats[peer] = 0
        if not isinstance(message, Ping):
            self._on_message(peer, message, frames[2:])

    def _beat(self) -> None:
        for peer in list(self._silent_beats):
            self._silent_beats[peer] += 1
            if self._silent_beats[peer] > self._max_silent_beats:
                self._end(peer, f"it heard nothing from us for {self._max_silent_beats * HEARTBEAT_S:g} s")
            self.send(peer, Ping())
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)

    def _end(self, peer: bytes, reason: str) -> None:
        self._channel.send([peer, msgspec.msgpack.encode(Reset(reason))])
        if self._silent_beats.pop(peer, None) is not None:
            self._loop.call_soon(self._on_lost, peer)
