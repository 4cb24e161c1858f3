"""What a producer and a consumer say to each other about a room."""

import re
import secrets
from enum import StrEnum
from typing import Annotated

import msgspec

WITHOUT_RDMA = "NIXL without RDMA"
"""How a node's fallback begins when NIXL has to use TCP."""

_TORCH_COUNTERS = re.compile(rb"/torch_\d+_\d+_\d+")
_COUNTERS_IN_A_FILE = 10_000


class Transport(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    TCP = "tcp"
    NIXL = "nixl"


def new_room() -> int:
    return secrets.randbits(63)


class Ticket(msgspec.Struct, frozen=True):
    """Where a consumer finds a room. The fields are the keys of the wire's `encode_handshake`."""

    bootstrap_host: str
    bootstrap_port: int
    bootstrap_room: int


class ArenaHandle(msgspec.Struct, frozen=True, tag=True):
    """Names a producer's shared pool to a consumer on the same host."""

    pid: int
    descriptor: int
    token: str


class CudaHandle(msgspec.Struct, frozen=True, tag=True):
    """Names a producer's pool on a GPU to a consumer on the same host. All but `gpu` is torch's own description."""

    gpu: str
    memory: bytes
    size_bytes: int
    offset_bytes: int
    counter_file: bytes
    counter_offset: int
    event: bytes
    needs_event: bool

    def __post_init__(self) -> None:
        """torch would map any shared memory of this name, and write at this offset."""
        if not _TORCH_COUNTERS.fullmatch(self.counter_file) or not 0 <= self.counter_offset < _COUNTERS_IN_A_FILE:
            raise ValueError("the handle does not name one of torch's counters")


class NixlHandle(msgspec.Struct, frozen=True, tag=True):
    agent: bytes
    address: int
    gpu: int | None


class PoolDescriptor(msgspec.Struct, frozen=True, array_like=True):
    """A producer's pool. Without a handle, each page of a part follows as a frame."""

    pages: int
    page_bytes: int
    layout: str
    handle: ArenaHandle | CudaHandle | NixlHandle | None
    has_fallback: bool = False
    """Whether a consumer that cannot open the handle may say `Unreadable`. Not if a peer named the transport."""


class Capabilities(msgspec.Struct, frozen=True, array_like=True):
    """What a consumer can read with."""

    transport: Transport = Transport.TCP
    memory_domain: str | None = None
    gpus: list[str] = []
    has_nixl: bool = False


class RoomMessage(msgspec.Struct, array_like=True, tag=True):
    room: int


class Ask(RoomMessage):
    """Consumer: send me what this room holds, now and later."""

    capabilities: Capabilities = Capabilities()
    skipped: Annotated[int, msgspec.Meta(ge=0)] = 0
    """So many first pages I have already."""


class Part(RoomMessage):
    """Producer: the next pages."""

    pages: list[int]
    last: bool
    descriptor: PoolDescriptor | None = None


class Unreadable(RoomMessage):
    """Consumer: I cannot open your pool, and drop every part that names it. Send those of all my rooms another way."""


class Ack(RoomMessage):
    """Consumer: I have copied everything."""


class Confirm(RoomMessage):
    """Producer: I held the pages until your acknowledgement, so your copy is good."""


class Fail(RoomMessage):
    """Either side: the transfer is over, and whatever was copied is void."""

    reason: str
