"""A prompt on its way through prefill."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from common.scheduling.blocks import embedding_pages
from common.scheduling.tenant import DEFAULT_TENANT, Tenant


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
    tenant: Tenant = DEFAULT_TENANT
    is_resumed: bool = False

    def missing(self) -> Iterator[Piece]:
        """Pieces with rows yet to be computed whose embedding has not arrived."""
        return (piece for piece in self.pieces if not piece.arrived and piece.ranges[-1].stop > self.computed)

    def computable(self) -> int:
        """How many tokens can be computed before the first missing piece."""
        limit = next((piece.ranges[0].start for piece in self.missing()), len(self.tokens))
        return max(0, limit - self.computed)
