"""A node without a model of its own: a port, a status, and the guests that the roster asks for."""

import asyncio
import logging
import os
import secrets

from common.node import protocol
from common.node.address import Address
from common.node.host import Host
from common.node.listener import Listener
from common.node.protocol import Message, Role
from common.node.settings import NodeSettings
from common.transfer.arena import memory_domain

log = logging.getLogger(__name__)

_STATUS_DELAY_S = 0.04


class BaseNode:
    def __init__(self, role: Role, settings: NodeSettings) -> None:
        self._role = role
        self._settings = settings
        self._id = f"{role}-{secrets.token_hex(4)}"
        self._watchers: set[bytes] = set()
        self._published: protocol.Status | None = None
        self._status_due = False
        self._host = Host(role, settings, self._publish_soon)
        self._listener = Listener(Address(settings.host, settings.port), self._receive, self._peer_lost)

    async def serve(self) -> None:
        self._host.begin(None)
        log.info("listening on %s, with no model of its own", Address(self._settings.host, self._settings.port))
        await asyncio.Future()

    def _receive(self, peer: bytes, message: Message, frames: list[memoryview]) -> None:
        if isinstance(message, protocol.Hello) and message.watch:
            self._watchers.add(peer)
            self._listener.send(peer, self._status())
        elif isinstance(message, protocol.Models):
            self._host.receive(peer, message)

    def _peer_lost(self, peer: bytes) -> None:
        self._watchers.discard(peer)
        self._host.peer_lost(peer)

    def _status(self) -> protocol.Status:
        return protocol.Status(
            id=self._id,
            role=self._role,
            pid=os.getpid(),
            state="empty",
            engine=None if self._role is Role.ENCODE else self._settings.engine,
            transport=self._settings.transport,
            memory_domain=memory_domain(),
            roster=self._host.roster.shared,
            guests=self._host.guests.statuses(),
        )

    def _publish_soon(self) -> None:
        if not self._status_due:
            self._status_due = True
            asyncio.get_running_loop().call_later(_STATUS_DELAY_S, self._publish)

    def _publish(self) -> None:
        self._status_due = False
        if (status := self._status()) != self._published:
            self._published = status
            for peer in self._watchers:
                self._listener.send(peer, status)
