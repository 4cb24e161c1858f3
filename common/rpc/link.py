"""One session with a node, from the side that connects."""

import asyncio
from collections.abc import Callable, Sequence

import msgspec
import zmq

from common.rpc.address import Address
from common.rpc.channel import Channel, new_socket
from common.rpc.peer_policy import PeerPolicy
from common.rpc.protocol import HEARTBEAT_S, Hello, Message, Ping, Reset, read_message
from common.wire import Frame, WireError

REFUSED = "hung up without an answer: is it a node, with the same --cluster-secret?"


class Link:
    """Messages arrive in order and without loss, until `on_lost` is called once. A lost link stays lost."""

    def __init__(
        self,
        address: Address,
        on_message: Callable[[Message, list[memoryview]], None],
        on_lost: Callable[[str], None],
        *,
        peer_policy: PeerPolicy,
        watch: bool = False,
    ) -> None:
        endpoint = f"tcp://{Address.parse(str(address))}"
        self._on_message = on_message
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._silent_beats, self._max_silent_beats = 0, peer_policy.silent_beats
        self._closed = self._has_heard = False
        socket = new_socket(zmq.DEALER, address.host)
        peer_policy.introduce(socket)
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        monitor.linger = 0
        socket.connect(endpoint)
        self._socket = socket
        self._channel = Channel(socket, self._receive)
        self._monitor = Channel(monitor, self._on_closed)
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)
        self.send(Hello(watch))

    def send(self, message: msgspec.Struct, frames: Sequence[Frame] = ()) -> None:
        if not self._channel.send([msgspec.msgpack.encode(message), *frames]):
            self._loop.call_soon(self._lose, "stopped reading")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._timer.cancel()
            self._socket.disable_monitor()
            self._monitor.close()
            self._channel.close()

    def _on_closed(self, _: list[memoryview]) -> None:
        self._lose("closed the connection" if self._has_heard else REFUSED)

    def _receive(self, frames: list[memoryview]) -> None:
        self._silent_beats, self._has_heard = 0, True
        try:
            message = read_message(frames[0])
        except WireError as error:
            self._lose(f"sent a {error}")
            return
        if isinstance(message, Reset):
            self._lose(f"ended the session: {message.reason}")
        elif not isinstance(message, Ping):
            self._on_message(message, frames[1:])

    def _beat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats > self._max_silent_beats:
            self._lose(f"did not answer for {self._max_silent_beats * HEARTBEAT_S:g} s")
            return
        self.send(Ping())
        self._timer = self._loop.call_later(HEARTBEAT_S, self._beat)

    def _lose(self, reason: str) -> None:
        if not self._closed:
            self.close()
            self._on_lost(reason)
