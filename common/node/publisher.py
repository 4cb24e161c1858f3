"""Keeps the routers that watch a node told of its status."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from common.rpc.protocol import STATUS_DELAY_S, Hello, Message, Status, Subscribe


@dataclass
class _Watcher:
    period_s: float
    told: Status
    told_s: float


class Publisher:
    """News of what the node can serve goes out at once. Its figures go no more often than each router asks."""

    def __init__(self, status: Callable[[], Status], send: Callable[[bytes, Status], None]) -> None:
        self._status = status
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._watchers: dict[bytes, _Watcher] = {}
        self._is_due = False

    def receive(self, peer: bytes, message: Message) -> None:
        if isinstance(message, Subscribe) or (isinstance(message, Hello) and message.watch):
            period_s = message.period_s if isinstance(message, Subscribe) else 0
            self._watchers[peer] = _Watcher(period_s, status := self._status(), self._loop.time())
            self._send(peer, status)

    def peer_lost(self, peer: bytes) -> None:
        self._watchers.pop(peer, None)

    def publish_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(STATUS_DELAY_S, self.publish)

    def publish(self) -> None:
        self._is_due = False
        status, now_s = self._status(), self._loop.time()
        for peer, watcher in self._watchers.items():
            if status == watcher.told:
                continue
            if status.offering == watcher.told.offering and now_s < watcher.told_s + watcher.period_s:
                self.publish_soon()
            else:
                watcher.told, watcher.told_s = status, now_s
                self._send(peer, status)
