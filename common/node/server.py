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
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, TypeVar

import msgspec

from common.engine.blocks import BlockPool
from common.engine.compute import Compute, prepare_compute_thread
from common.errors import TooLargeError
from common.models.checkpoint import Checkpoint, fetch_checkpoint
from common.models.weights import Weights
from common.node import protocol
from common.node.address import Address
from common.node.listener import Listener
from common.node.protocol import AttemptMessage, FailureKind, HostedModel, Load, Message, Role
from common.node.settings import NodeSettings
from common.transfer.arena import memory_domain
from common.transfer.inbox import Destination, Inbox
from common.transfer.messages import Confirm, Fail, RoomMessage, Ticket
from common.transfer.outbox import Outbox
from common.transfer.pages import Pages
from common.transfer.transports import Transports
from common.wire import Frame

log = logging.getLogger(__name__)
T = TypeVar("T")
OnClosed = Callable[[str | None], None]

_STATUS_DELAY_S = 0.04


class OverloadedError(Exception):
    """The node's queue is full."""


class NodeServer(ABC):
    role: ClassVar[Role]
    transports: Transports
    inbox: Inbox
    kv_format: str | None = None

    def __init__(self, settings: NodeSettings) -> None:
        self.counters: Counter[str] = Counter()
        self._outbox: Outbox | None = None
        self._settings = settings
        self._id = f"{self.role}-{secrets.token_hex(4)}"
        self._model: HostedModel | None = None
        self._compute: Compute | None = None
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
        """Take a router's message. An exception fails its attempt alone."""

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
        checkpoint = await self.on_compute_thread(lambda: fetch_checkpoint(settings, weights=True))
        weights = await self.on_compute_thread(lambda: Weights(checkpoint, settings.load_format))
        self._compute = compute = await self.on_compute_thread(lambda: self.choose_compute(checkpoint))
        self.transports = self.open_transports(compute)
        self.inbox = Inbox(self.transports)
        max_tokens = await self.start(checkpoint, weights, compute)
        self._model = HostedModel(checkpoint.id, f"{compute.dtype_name} {weights.digest}", max_tokens, self.kv_format)
        gc.freeze()  # or a full collection walks all of torch and transformers between two tokens
        log.info("ready on %s: %s", Address(settings.host, settings.port), compute)
        while True:
            self._changed.clear()
            self._publish_soon()
            if not await self.step():
                await self._changed.wait()

    def choose_compute(self, checkpoint: Checkpoint) -> Compute:
        return Compute.choose(self._settings, checkpoint)

    def open_transports(self, compute: Compute) -> Transports:
        return Transports(self._settings.transport, self._settings.host, compute.device)

    async def on_compute_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def open_outbox(self, pool: Pages | None, on_closed: Callable[[int, str | None], None]) -> Outbox:
        def send(peer: bytes, message: RoomMessage, frames: Sequence[Frame]) -> None:
            if isinstance(message, Confirm):
                self.counters["handoffs"] += 1
            self._listener.send(peer, message, frames)

        self._outbox = Outbox(pool, self.transports, send, on_closed)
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

    def pull(self, ticket: Ticket, into: Pages, pages: list[int], owner: BlockPool, on_closed: OnClosed) -> None:
        """Fill pages that were taken from `owner`. It gets them back only once no late write can land in them."""

        def on_settled() -> None:
            owner.release(pages)
            self.changed()

        self.inbox.pull(ticket, Destination(into, pages, on_closed, on_settled))
        owner.hold(pages)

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
        except TooLargeError as error:
            self.fail(message.attempt, FailureKind.TOO_LARGE, str(error))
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
        compute = self._compute if self._model else None
        rooms = (len(self.inbox) if compute else 0) + (len(self._outbox.rooms) if self._outbox else 0)
        return protocol.Status(
            id=self._id,
            role=self.role,
            pid=os.getpid(),
            state="ready" if self._model else "loading",
            engine=None if self.role is Role.ENCODE else self._settings.engine,
            device=str(compute.device) if compute else None,
            kernels=compute.kernels_name if compute else None,
            fallbacks=compute.fallbacks + self.transports.fallbacks if compute else [],
            models=[self._model] if self._model else [],
            transport=self._settings.transport,
            memory_domain=memory_domain(),
            transports=sorted(self.transports.used) if compute else [],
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
