"""What a node and its ranks say about embeddings, over a local socket."""

import msgspec

from common.rpc.peer_policy import PeerPolicy
from common.rpc.rooms import Ticket, Transport


class RankSetup(msgspec.Struct):
    endpoint: str
    pages: int
    width: int
    transport: Transport
    host: str
    peer_policy: PeerPolicy


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Joined(_Message):
    """Rank: I am here, and this is where I settled for less."""

    fallbacks: list[str]


class Pull(_Message):
    ticket: Ticket
    pages: list[int]


class Leave(_Message):
    room: int
    reason: str


class Pulled(_Message):
    room: int
    failure: str | None
    transports: set[Transport]


class Settled(_Message):
    """Rank: no more writes can land for this room."""

    room: int


decoder: msgspec.msgpack.Decoder[Joined | Pull | Leave | Pulled | Settled] = msgspec.msgpack.Decoder(
    Joined | Pull | Leave | Pulled | Settled
)
