"""A reply that is not streamed. Its logprobs may be hundreds of megabytes, so they are encoded as they come."""

import asyncio
from collections.abc import Iterator, Mapping

import msgspec
from starlette.types import Send

_PLACE = b"\0"  # which JSON text never holds
_WRITE_BYTES = 256 << 10


class EncodedList:
    """Stands for a JSON array in a reply."""

    def __init__(self) -> None:
        self.items = bytearray()

    def append(self, item: object) -> int:
        """Returns its size in bytes."""
        encoded = (b"," if self.items else b"") + msgspec.json.encode(item)
        self.items += encoded
        return len(encoded)


def encode_reply(reply: Mapping[str, object]) -> list[bytes | bytearray]:
    """Its JSON, in parts."""
    lists: list[bytearray] = []

    def leave_place(encoded: EncodedList) -> msgspec.Raw:
        lists.append(encoded.items)
        return msgspec.Raw(b"[%b]" % _PLACE)

    first, *others = msgspec.json.encode(reply, enc_hook=leave_place).split(_PLACE)
    parts: list[bytes | bytearray] = [first]
    for items, following in zip(lists, others, strict=True):
        parts += [items, following]
    return parts


async def send_reply(parts: list[bytes | bytearray], send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    pending = b""
    for piece in _pieces(parts):
        if len(pending) >= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": pending, "more_body": True})
            await asyncio.sleep(0)
            pending = b""
        pending += piece
    await send({"type": "http.response.body", "body": pending})


def _pieces(parts: list[bytes | bytearray]) -> Iterator[bytes | bytearray]:
    for part in parts:
        for start in range(0, len(part), _WRITE_BYTES):
            yield part[start : start + _WRITE_BYTES]
