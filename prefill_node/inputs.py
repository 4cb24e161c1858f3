"""Reads the media of a prompt from the wire's `MultimodalInputs`."""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from common import wire
from common.errors import TooLargeError
from common.rpc.protocol import Prefill
from common.rpc.rooms import Ticket
from common.scheduling.prefix import MediaSpan, check_layout, media_span
from common.scheduling.sequence import Piece


@dataclass(frozen=True)
class Media:
    tickets: dict[Piece, Ticket]
    mrope_positions: NDArray[np.int64] | None

    @property
    def position_delta(self) -> int:
        positions = self.mrope_positions
        return 0 if positions is None else int(positions.max()) + 1 - positions.shape[1]

    @property
    def spans(self) -> list[MediaSpan]:
        ranges = ((piece.key, each) for piece in self.tickets for each in piece.ranges)
        return [media_span(key, each.start, each.stop, self.mrope_positions) for key, each in ranges]

    @property
    def page_count(self) -> int:
        return sum(piece.page_count for piece in self.tickets)


def read_media(work: Prefill, frames: list[memoryview], pool_pages: int) -> Media:
    inputs = wire.decode(frames, wire.MultimodalInputs)
    media = Media(_read_pieces(work, inputs), _read_positions(work, inputs))
    if media.page_count > pool_pages:
        raise TooLargeError(f"the media needs {media.page_count / pool_pages:.1f} times its --embedding-cache-size")
    return media


def _read_pieces(work: Prefill, inputs: wire.MultimodalInputs) -> dict[Piece, Ticket]:
    if len(inputs.mm_items) != len(work.piece_keys):
        raise ValueError(f"{len(inputs.mm_items)} items came with {len(work.piece_keys)} keys")
    tickets = {}
    for item, key in zip(inputs.mm_items, work.piece_keys, strict=True):
        try:
            ticket = msgspec.convert(item.encode_handshake, Ticket)
        except msgspec.ValidationError as error:
            raise ValueError(f"an item lacks a valid encode_handshake: {error}") from error
        tickets[Piece(key, [range(first, last + 1) for first, last in item.offsets or []])] = ticket
    check_layout((each for piece in tickets for each in piece.ranges or [range(0)]), len(work.token_ids))
    return tickets


def _read_positions(work: Prefill, inputs: wire.MultimodalInputs) -> NDArray[np.int64] | None:
    positions = inputs.mrope_positions
    if positions is None:
        return None
    if (positions.dtype, positions.shape) != ("int64", [3, len(work.token_ids)]):
        raise ValueError(f"mrope_positions must be int64 of shape [3, {len(work.token_ids)}], not {positions}")
    values = np.frombuffer(positions.data, np.int64).reshape(3, -1)
    if values.min() < 0 or values.max() >= 2**31:
        raise ValueError("mrope_positions must lie between 0 and 2**31")
    return values
