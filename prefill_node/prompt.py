"""A prompt on its way through prefill, and the keys that its blocks are cached under."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from common.engine.blocks import BLOCK_TOKENS, embedding_pages
from common.scheduling.claim import ANYONE, Claim


@dataclass(eq=False)
class Piece:
    key: bytes
    ranges: list[range]
    """The positions that the embedding's rows fill, in order."""
    arrived: bool = False
    pages: list[int] = field(default_factory=list)
    """Where the embedding lands."""

    @property
    def rows(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def page_count(self) -> int:
        return embedding_pages(self.rows)

    def within(self, start: int, end: int) -> Iterator[tuple[int, slice]]:
        """Each run of rows that lies in these positions, with the position of its first."""
        row = 0
        for positions in self.ranges:
            low, high = max(start, positions.start), min(end, positions.stop)
            if low < high:
                yield low, slice(row + low - positions.start, row + high - positions.start)
            row += len(positions)


@dataclass(eq=False)
class Prompt:
    attempt: int
    arrival_ns: int
    tokens: list[int]
    pieces: list[Piece]
    block_keys: list[bytes]
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    """Tokens whose KV exists, from the cache or from earlier chunks."""
    claim: Claim = ANYONE
    is_resumed: bool = False

    def missing(self) -> Iterator[Piece]:
        """Pieces with rows yet to be computed whose embedding has not arrived."""
        return (piece for piece in self.pieces if not piece.arrived and piece.ranges[-1].stop > self.computed)

    def computable(self) -> int:
        """How many tokens can be computed before the first missing piece."""
        limit = next((piece.ranges[0].start for piece in self.missing()), len(self.tokens))
        return max(0, limit - self.computed)


def check_layout(pieces: list[Piece], tokens: int) -> None:
    end = 0
    for piece in pieces:
        for positions in piece.ranges or [range(0)]:
            if not end <= positions.start < positions.stop <= tokens:
                raise ValueError("item offsets must be in order, apart, not empty, and inside the prompt")
            end = positions.stop


def block_keys(
    salt: bytes, tokens: list[int], pieces: list[Piece], mrope_positions: NDArray[np.int64] | None = None
) -> list[bytes]:
    """A key for each full block. It covers all tokens, media and positions up to the block's end."""
    media: dict[int, list[tuple[bytes, int, int]]] = {}
    for piece in pieces:
        for positions in piece.ranges:
            for index in range(positions.start // BLOCK_TOKENS, (positions.stop - 1) // BLOCK_TOKENS + 1):
                media.setdefault(index, []).append((piece.key, positions.start, positions.stop))
    keys, key = [], salt
    for index in range(len(tokens) // BLOCK_TOKENS):
        block = slice(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS)
        # The same frames at another rate have other positions. Text before the first piece has the usual ones.
        places = mrope_positions[:, block].tobytes() if mrope_positions is not None and index in media else None
        key = blake3(msgspec.msgpack.encode((key, tokens[block], media.get(index), places))).digest()
        keys.append(key)
    return keys
