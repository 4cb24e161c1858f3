"""One rank's end of the rendezvous. It has a thread of its own, so that embeddings arrive during a step."""

import threading
from concurrent.futures import Future
from functools import partial

import msgspec
import torch
import uvloop
import zmq

from common.engine.vllm.rank_messages import Joined, Leave, Pull, Pulled, RankSetup, Settled, decoder
from common.rpc.channel import Channel, new_socket
from common.transfer.embeddings import EmbeddingPool
from common.transfer.inbox import Destination, Inbox
from common.transfer.transports import Transports


class RankInbox:
    def __init__(self, setup: RankSetup, dtype: torch.dtype, device: torch.device) -> None:
        self.pool = EmbeddingPool(setup.pages, setup.width, dtype, device)
        started: Future[None] = Future()
        loop = uvloop.new_event_loop()
        loop.call_soon(self._start, setup, started)
        threading.Thread(target=loop.run_forever, name="embeddings", daemon=True).start()
        started.result()

    def _start(self, setup: RankSetup, started: "Future[None]") -> None:
        try:
            self._transports = Transports(setup.transport, setup.host, self.pool.device)
            self._transports.register(self.pool)
            self._inbox = Inbox(self._transports, setup.peer_policy)
            socket = new_socket(zmq.DEALER, "")
            socket.connect(setup.endpoint)
            self._node = Channel(socket, self._receive)
            self._tell(Joined(self._transports.fallbacks))
            started.set_result(None)
        except Exception as error:
            started.set_exception(error)

    def _receive(self, frames: list[memoryview]) -> None:
        message = decoder.decode(frames[0])
        if isinstance(message, Leave):
            self._inbox.leave(message.room, message.reason)
        elif isinstance(message, Pull):
            room = message.ticket.bootstrap_room
            on_closed, on_settled = partial(self._closed, room), partial(self._tell, Settled(room))
            try:
                self._inbox.pull(message.ticket, Destination(self.pool, message.pages, on_closed, on_settled))
            except ValueError as error:
                on_closed(str(error))

    def _closed(self, room: int, failure: str | None) -> None:
        self._tell(Pulled(room, failure, self._transports.used))

    def _tell(self, message: msgspec.Struct) -> None:
        self._node.send([msgspec.msgpack.encode(message)])
