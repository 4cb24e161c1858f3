"""What the three node roles share: sessions, status, and the loop of plan, run and apply.

All state belongs to the event loop. Only `load_model` and the runner's step go to the compute thread,
so heartbeats, cancels and transfers carry on during a long step.
"""

import asyncio
import gc
import logging
import os
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, TypeVar

import msgspec

from common.engine.compute import Compute, prepare_compute_thread
from common.errors import StartupError
from common.models.checkpoint import Checkpoint, fetch_checkpoint
from common.models.weights import Weights
from common.node import protocol
from common.node.address import Address
from common.node.listener import Listener
from common.node.protocol import AttemptMessage, FailureKind, HostedModel, Load, Message, Role
from common.node.settings import NodeSettings
from common.transfer.arena import memory_domain
from common.transfer.inbox import Inbox
from common.transfer.messages import Fail, RoomMessage, Transport
from common.transfer.outbox import Outbox
from common.transfer.pages import Pages

log = logging.getLogger(__name__)
T = TypeVar("T")

_STATUS_DELAY_S = 0.04


class OverloadedError(Exception):
    """The node's queue is full."""


class NodeServer(ABC):
    role: ClassVar[Role]

    def __init__(self, settings: NodeSettings) -> None:
        self.counters: Counter[str] = Counter()
        self.inbox = Inbox(settings.transport, self.note_transport)
        self._outbox: Outbox | None = None
        self._settings = settings
        self._id = f"{self.role}-{secrets.token_hex(4)}"
        self._model: HostedModel | None = None
        self._compute: Compute | None = None
        self._transports: set[Transport] = set()
        self._owners: dict[int, bytes] = {}
        self._watchers: set[bytes] = set()
        self._published: protocol.Status | None = None
        self._status_due = False
        self._changed = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "compute", prepare_compute_thread, (settings.threads, settings.nice))
        self._listener = Listener(Address(settings.host, settings.port), self._receive, self._peer_lost)

    @abstractmethod
    async def start(self, checkpoint: Checkpoint, weights: Weights, compute: Compute) -> int | None:
        """Load the model. Returns the longest sequence that this node can hold, if it holds any."""

    @abstractmethod
    def handle(self, message: AttemptMessage, frames: list[memoryview]) -> None:
        """Take a router's message. ValueError and OverloadedError fail its attempt alone."""

    @abstractmethod
    def drop(self, attempt: int, reason: str) -> None:
        """Give up all that the attempt holds, if anything."""

    @abstractmethod
    async def step(self) -> bool:
        """Plan, run and apply one step. False if there was nothing to do."""

    @abstractmethod
    def load(self) -> Load: ...

    async def serve(self) -> None:
        settings = self._settings
        if settings.transport is Transport.SHM and memory_domain() is None:
            raise StartupError("--transport shm needs Linux")
        checkpoint = await self.on_compute_thread(lambda: fetch_checkpoint(settings, weights=True))
        weights = await self.on_compute_thread(lambda: Weights(checkpoint, settings.load_format))
        self._compute = compute = await self.on_compute_thread(lambda: Compute.choose(settings, checkpoint))
        max_tokens = await self.start(checkpoint, weights, compute)
        self._model = HostedModel(checkpoint.id, f"{compute.dtype_name} {weights.digest}", max_tokens)
        gc.freeze()  # or a full collection walks all of torch and transformers between two tokens
        log.info("ready on %s: %s", Address(settings.host, settings.port), compute)
        while True:
            self._changed.clear()
            self._publish_soon()
            if not await self.step():
                await self._changed.wait()

    async def on_compute_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def open_outbox(self, pool: Pages, on_closed: Callable[[int, str | None], None]) -> Outbox:
        transport = self._settings.transport
        if transport is Transport.SHM and pool.arena is None:
            raise StartupError("--transport shm cannot share a pool that lies on an accelerator")
        self._outbox = Outbox(pool, transport, self._listener.send, on_closed, self.note_transport)
        return self._outbox

    def changed(self) -> None:
        """Say that there may be work to plan and a status to publish."""
        self._changed.set()
        self._publish_soon()

    def reply(self, message: AttemptMessage) -> None:
        if owner := self._owners.get(message.attempt):
            self._listener.send(owner, message)

    def emit(self, tokens: list[tuple[int, int, int]]) -> None:
        """Send a step's tokens, in one message for each router."""
        by_owner: dict[bytes, list[tuple[int, int, int]]] = {}
        for token in tokens:
            if owner := self._owners.get(token[0]):
                by_owner.setdefault(owner, []).append(token)
        for owner, owned in by_owner.items():
            self._listener.send(owner, protocol.Tokens(owned))

    def fail(self, attempt: int, kind: FailureKind, reason: str) -> None:
        self.reply(protocol.Failed(attempt, kind, reason))
        self._end(attempt, reason)

    def note_transport(self, transport: Transport) -> None:
        if transport not in self._transports:
            self._transports.add(transport)
            log.info("transferring over %s", transport)

    def _receive(self, peer: bytes, message: Message, frames: list[memoryview]) -> None:
        if isinstance(message, protocol.Hello) and message.watch:
            self._watchers.add(peer)
            self._listener.send(peer, self._status())
        elif isinstance(message, RoomMessage):
            if self._outbox:
                self._outbox.receive(peer, message)
            else:
                self._listener.send(peer, Fail(message.room, "this node has no rooms"))
        elif isinstance(message, AttemptMessage):
            self._receive_for_attempt(peer, message, frames)
        self.changed()

    def _receive_for_attempt(self, peer: bytes, message: AttemptMessage, frames: list[memoryview]) -> None:
        if isinstance(message, protocol.Work):
            self._owners.setdefault(message.attempt, peer)
        if self._owners.get(message.attempt) != peer:
            return  # the attempt has ended here
        try:
            if isinstance(message, protocol.Cancel):
                self._end(message.attempt, "the request ended")
            elif isinstance(message, protocol.Work) and (not self._model or message.model != self._model.id):
                raise ValueError(f"this node does not serve {message.model}")
            else:
                self.handle(message, frames)
        except ValueError as error:
            self.fail(message.attempt, FailureKind.INVALID, str(error))
        except OverloadedError:
            self.fail(message.attempt, FailureKind.OVERLOADED, "its queue is full")
        except Exception as error:
            log.exception("could not handle %s", type(message).__name__)
            self.fail(message.attempt, FailureKind.INTERNAL, repr(error))

    def _peer_lost(self, peer: bytes) -> None:
        self._watchers.discard(peer)
        for attempt in [attempt for attempt, owner in self._owners.items() if owner == peer]:
            self._end(attempt, "its router was lost")
        if self._outbox:
            self._outbox.peer_lost(peer)
        self.changed()

    def _end(self, attempt: int, reason: str) -> None:
        if self._owners.pop(attempt, None) and self._model:
            self.drop(attempt, reason)
            self.changed()

    def _status(self) -> protocol.Status:
        compute = self._compute
        rooms = len(self.inbox) + (len(self._outbox.rooms) if self._outbox else 0)
        return protocol.Status(
            id=self._id,
            role=self.role,
            pid=os.getpid(),
            state="ready" if self._model else "loading",
            engine=None if self.role is Role.ENCODE else self._settings.engine,
            device=str(compute.device) if compute else None,
            kernels=compute.kernels_name if compute else None,
            fallbacks=compute.fallbacks if compute else [],
            models=[self._model] if self._model else [],
            transport=self._settings.transport,
            memory_domain=memory_domain(),
            transports=sorted(self._transports),
            load=msgspec.structs.replace(self.load(), rooms=rooms) if self._model else Load(),
            counters=dict(self.counters),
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
