"""A ZMQ socket on the event loop, with callbacks: a future for each message would cost more than the message."""

import asyncio
from collections.abc import Callable, Sequence

import zmq

from common.wire import Frame

_MAX_FRAME_BYTES = 1 << 30
_MAX_QUEUED_MESSAGES = 65_536
_DRAIN_S = 0.025  # a router that is behind takes several steps' tokens, and writes them together
# pyzmq's enums and multipart calls take longer than a small message does.
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_EVENTS, _READABLE = zmq.EVENTS, int(zmq.POLLIN)


def new_socket(kind: int, host: str) -> zmq.Socket[bytes]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.max_sockets = 16_384
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in host
    socket.maxmsgsize = _MAX_FRAME_BYTES
    socket.sndhwm = socket.rcvhwm = _MAX_QUEUED_MESSAGES
    return socket


class Channel:
    def __init__(self, socket: zmq.Socket[bytes], on_frames: Callable[[list[memoryview]], None]) -> None:
        self._socket = socket
        self._on_frames = on_frames
        self._loop = asyncio.get_running_loop()
        self._drain_due = False
        self._loop.add_reader(socket.fileno(), self._drain)
        self._drain_soon()

    def send(self, frames: Sequence[Frame]) -> bool:
        """Queue a message without copying its large frames. False if the peer is gone or has stopped reading."""
        if self._socket.closed:
            return False
        self._drain_soon()  # the descriptor is edge-triggered, and sending may swallow an edge
        try:
            for number, frame in enumerate(frames, start=1):
                self._socket.send(frame, _NOBLOCK if number == len(frames) else _MORE, copy=False)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        self._drain_due = False
        deadline_s = self._loop.time() + _DRAIN_S
        while not self._socket.closed and int(self._socket.get(_EVENTS)) & _READABLE:
            if self._loop.time() > deadline_s:
                self._drain_soon()  # let timers and other sockets have a turn
                return
            try:
                frames = [self._socket.recv(_NOBLOCK, copy=False)]
                while frames[-1].more:
                    frames.append(self._socket.recv(_NOBLOCK, copy=False))
                self._on_frames([frame.buffer for frame in frames])
            except Exception:
                self._drain_soon()
                raise
