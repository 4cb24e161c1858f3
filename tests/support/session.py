"""Speaks to a node as a router does, in order to say what a router never would."""

import time
from contextlib import contextmanager

import msgspec
import zmq

from common import wire
from common.identity import ModelId
from common.rpc import protocol

_PATIENCE_S = 60


class Session:
    def __init__(self, socket, node):
        self._socket = socket
        self.model = ModelId(node["models"][0]["name"], node["models"][0]["revision"])

    def send(self, *frames):
        self._socket.send_multipart([f if isinstance(f, wire.Frame) else msgspec.msgpack.encode(f) for f in frames])

    def send_features(self, attempt, ticket, tile):
        items = [wire.MultimodalDataItem(wire.Modality.IMAGE, feature=tile)]
        request = wire.EncodeRequest(request_id="r", items=items, **msgspec.structs.asdict(ticket))
        self.send(protocol.Features(attempt), *wire.encode(request))

    def receive(self):
        deadline_s = time.monotonic() + _PATIENCE_S
        while isinstance(reply := protocol.read_message(self._socket.recv_multipart()[0]), protocol.Ping):
            assert time.monotonic() < deadline_s, "the node sent only heartbeats"
            self.send(reply)
        return reply

    def poll(self, patience_s):
        """The next message but for heartbeats, or None."""
        while self._socket.poll(1000 * patience_s):
            if not isinstance(reply := protocol.read_message(self._socket.recv_multipart()[0]), protocol.Ping):
                return reply
            self.send(reply)
        return None

    def exchange(self, *frames):
        self.send(*frames)
        return self.receive()


@contextmanager
def session(node):
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, _PATIENCE_S * 1000
        socket.connect(f"tcp://{node['address']}")
        socket.send(msgspec.msgpack.encode(protocol.Hello(watch=False)))
        yield Session(socket, node)
