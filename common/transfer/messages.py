"""What a producer and a consumer say to each other about a room."""

import secrets
from enum import StrEnum

import msgspec


class Transport(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    TCP = "tcp"


def new_room() -> int:
    return secrets.randbits(63)


class Ticket(msgspec.Struct, frozen=True):
    """Where a consumer finds a room. The fields are the keys of the wire's `encode_handshake`."""

    bootstrap_host: str
    bootstrap_port: int
    bootstrap_room: int


class ArenaHandle(msgspec.Struct, frozen=True):
    """Names a producer's shared pool to a consumer on the same host."""

    pid: int
    descriptor: int
    token: str


class RoomMessage(msgspec.Struct, array_like=True, tag=True):
    room: int


class Ask(RoomMessage):
    """Consumer: send me what this room holds, now and later."""

    transport: Transport = Transport.TCP
    memory_domain: str | None = None


class Part(RoomMessage):
    """Producer: the next pages. They lie in `arena`, or else follow as one frame each."""

    pages: list[int]
    last: bool
    layout: str = ""
    arena: ArenaHandle | None = None


class Ack(RoomMessage):
    """Consumer: I have copied everything."""


class Confirm(RoomMessage):
    """Producer: I held the pages until your acknowledgement, so your copy is good."""


class Fail(RoomMessage):
    """Either side: the transfer is over, and whatever was copied is void."""

    reason: str
