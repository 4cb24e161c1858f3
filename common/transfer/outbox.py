"""A node's producer, joined to its pool and its socket."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from common.rpc.rooms import (
    ArenaHandle,
    Ask,
    Capabilities,
    Confirm,
    CudaHandle,
    Part,
    PoolDescriptor,
    RoomMessage,
    Transport,
    Unreadable,
)
from common.transfer.arena import memory_domain
from common.transfer.cuda_ipc import export_pool, visible_gpus
from common.transfer.pages import Pages
from common.transfer.producer import Producer
from common.transfer.transports import Transports, choose_transport
from common.wire import Frame

# Where the consumer's event loop does the copying, a part should hold it up for only a few milliseconds.
_PART_BYTES = {Transport.TCP: 4 << 20, Transport.SHM: 32 << 20}


@dataclass
class Delivery:
    """What one consumer got from one room."""

    transport: Transport
    size_bytes: int = 0
    last_part_s: float = 0


class Outbox:
    """Without a pool its rooms carry no data, and only confirm a copy that vLLM made with NIXL."""

    def __init__(
        self,
        pool: Pages | None,
        transports: Transports,
        send: Callable[[bytes, RoomMessage, Sequence[Frame]], None],
        on_closed: Callable[[int, str | None], None],
        on_delivered: Callable[[int, Delivery], None] = lambda *_: None,
    ) -> None:
        loop = asyncio.get_running_loop()
        self._pool = pool
        self._transports = transports
        self._send = send
        self.nixl_handle = transports.register(pool) if pool else None
        self._chosen: dict[bytes, Transport] = {}
        self._capabilities: dict[bytes, Capabilities] = {}
        self._on_delivered = on_delivered
        self._deliveries: dict[int, dict[bytes, Delivery]] = {}

        def report_later(room: int, failure: str | None) -> None:
            self._deliveries.pop(room, None)
            loop.call_soon(on_closed, room, failure)  # the role may be in the middle of opening the room

        self.rooms = Producer(self._deliver, report_later)

    def receive(self, peer: bytes, message: RoomMessage) -> None:
        if isinstance(message, Unreadable):
            self._fall_back(peer)
            return
        if isinstance(message, Ask) and self._pool and peer not in self._chosen:
            try:
                self._chosen[peer] = self._choose(self._pool, message.capabilities)
                self._capabilities[peer] = message.capabilities
            except ValueError as error:
                self.rooms.abort(message.room, str(error))
        self.rooms.receive(peer, message)

    def peer_lost(self, peer: bytes) -> None:
        self.rooms.peer_lost(peer)
        self._chosen.pop(peer, None)
        self._capabilities.pop(peer, None)

    def _has_fallback(self, peer: bytes) -> bool:
        is_auto = self._transports.setting is self._capabilities[peer].transport is Transport.AUTO
        return is_auto and self._chosen[peer] is not Transport.TCP

    def _fall_back(self, peer: bytes) -> None:
        """To the next transport, for as long as this peer stays connected."""
        if peer not in self._chosen or not self._has_fallback(peer):
            return
        failed = self._chosen[peer]
        has_nixl = failed is Transport.SHM and self._capabilities[peer].has_nixl and self.nixl_handle is not None
        self._chosen[peer] = chosen = choose_transport(Transport.AUTO, Transport.AUTO, False, has_nixl)
        self._transports.note_fallback(
            f"{chosen} instead of {failed}: a peer cannot open this node's pool, and logs why"
        )
        for deliveries in self._deliveries.values():
            deliveries.pop(peer, None)
        self.rooms.resend(peer)

    def _choose(self, pool: Pages, capabilities: Capabilities) -> Transport:
        settings = self._transports.setting, capabilities.transport
        can_share = (
            set(settings) <= {Transport.AUTO, Transport.SHM}
            and capabilities.memory_domain is not None
            and capabilities.memory_domain == memory_domain()
            and (pool.data.is_cpu or visible_gpus()[pool.data.device.index] in capabilities.gpus)
            and self._shared_handle is not None
        )
        return choose_transport(*settings, can_share, capabilities.has_nixl and self.nixl_handle is not None)

    @cached_property
    def _shared_handle(self) -> ArenaHandle | CudaHandle | None:
        assert self._pool
        try:
            return self._pool.arena if self._pool.data.is_cpu else export_pool(self._pool.data)
        except RuntimeError as error:
            self._transports.note_fallback(f"no CUDA IPC: {error}")
            return None

    def _account(self, peer: bytes, message: RoomMessage) -> None:
        if isinstance(message, Part):
            transport = self._chosen.get(peer, Transport.NIXL)
            delivery = self._deliveries.setdefault(message.room, {}).setdefault(peer, Delivery(transport))
            delivery.size_bytes += len(message.pages) * self._pool.page_bytes if self._pool else 0
            delivery.last_part_s = time.monotonic()
        elif isinstance(message, Confirm):
            delivery = self._deliveries[message.room][peer]
            self._transports.note_used(delivery.transport)
            self._on_delivered(message.room, delivery)

    def _deliver(self, peer: bytes, message: RoomMessage) -> None:
        pool = self._pool
        self._account(peer, message)
        if not isinstance(message, Part) or pool is None:
            self._send(peer, message, ())
            return
        transport = self._chosen[peer]
        shared = self._shared_handle if transport is Transport.SHM else None
        handle = self.nixl_handle if transport is Transport.NIXL else shared
        descriptor = PoolDescriptor(pool.count, pool.page_bytes, pool.layout, handle, self._has_fallback(peer))
        is_copied_by_host = descriptor.handle is None or isinstance(descriptor.handle, ArenaHandle)
        step = max(1, _PART_BYTES[transport] // pool.page_bytes if is_copied_by_host else len(message.pages))
        for start in range(0, max(len(message.pages), 1), step):
            pages = message.pages[start : start + step]
            last = message.last and start + step >= len(message.pages)
            self._send(peer, Part(message.room, pages, last, descriptor), [] if descriptor.handle else pool.read(pages))
