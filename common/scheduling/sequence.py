"""One attempt's tokens on a language node, and how far the node has come with them."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from common.scheduling.blocks import BLOCK_TOKENS, blocks_for, embedding_pages
from common.scheduling.duty import Duty
from common.scheduling.prefix import BlockKeys
from common.scheduling.tenant import DEFAULT_TENANT, Priority, Tenant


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


@dataclass
class RecurrentState:
    """Where a sequence keeps the state of recurrent layers: in further blocks of the KV pool."""

    blocks: list[int] = field(default_factory=list)
    restored: list[int] = field(default_factory=list)
    """A cached snapshot, from which its next step begins."""
    saved: list[int] = field(default_factory=list)
    """A new snapshot, which the step in progress fills."""
    snapshot_points: list[int] = field(default_factory=list)

    @property
    def held(self) -> list[int]:
        return [*self.blocks, *self.restored, *self.saved]


@dataclass(eq=False, slots=True)
class Sequence:
    attempt: int
    duty: Duty
    tokens: list[int]
    """The node appends each new token, unless its duty is only to prefill."""
    final_length: int
    """The most tokens that it can come to on this node."""
    tenant: Tenant = DEFAULT_TENANT
    arrival_ns: int = 0
    is_resumed: bool = False
    pieces: list[Piece] = field(default_factory=list)
    """Those whose embeddings this node may ask for."""
    computed: int = 0
    """Tokens whose KV exists: from the cache, from earlier steps or from a hand-off."""
    overlaps: bool = True
    """Whether its prompt is computed as embeddings arrive, or only once all have."""
    is_partial: bool = False
    """Whether its blocks are for only the beginning of its prompt, and go back once that is computed."""
    initial_length: int = field(init=False)
    """How many tokens it came with."""
    blocks: "array[int]" = field(default_factory=partial(array, "i"))
    """An array, because every step copies it."""
    keys: BlockKeys = field(default_factory=BlockKeys)
    state: RecurrentState = field(default_factory=RecurrentState)
    """Like `blocks` and `keys`, for an engine that uses our `BlockPool`."""
    whole_runs: list[range] = field(default_factory=list)
    """Rows that attend to each other both ways. A chunk may begin among them, but not end there."""

    def __post_init__(self) -> None:
        self.initial_length = len(self.tokens)

    @property
    def priority(self) -> Priority:
        return self.tenant.priority

    @property
    def cost(self) -> int:
        """Against its tenant's fair share. An earlier attempt has paid for one that is resumed."""
        return 0 if self.is_resumed else self.final_length

    @property
    def is_streaming(self) -> bool:
        return len(self.tokens) > self.initial_length

    @property
    def can_stream(self) -> bool:
        """After a hand-off it needs both its KV and the token that prefill sampled. Either may come first."""
        return self.initial_length <= self.computed < len(self.tokens)

    @property
    def awaits_encoder(self) -> bool:
        return any(self.missing(self.computed))

    @property
    def computable(self) -> int:
        """How many tokens of its prompt this node can compute now.

        Before a missing piece it stops with a full block, which the cache can keep while the prompt waits.
        """
        if self.computed >= self.initial_length or not self.duty.prefills:
            return 0
        piece = next(self.missing(self.computed), None)
        if piece is None:
            return self.initial_length - self.computed
        limit = piece.ranges[0].start // BLOCK_TOKENS * BLOCK_TOKENS
        return self.run_around(limit).stop - self.computed if self.overlaps and limit > self.computed else 0

    @property
    def first_blocks(self) -> int:
        """For the prompt and the first token, or for as much as can be computed. The last token never needs KV."""
        if self.awaits_encoder:
            return blocks_for(self.computed + self.computable)
        return blocks_for(min(self.initial_length + 1, self.final_length - 1))

    @property
    def blocks_to_come(self) -> int:
        return max(0, blocks_for(self.final_length - 1) - len(self.blocks))

    @property
    def needs_block(self) -> bool:
        return len(self.blocks) * BLOCK_TOKENS < len(self.tokens)

    @property
    def is_ready_to_stream(self) -> bool:
        """`can_stream`, and not `needs_block`. Every step asks this of every sequence."""
        return self.initial_length <= self.computed < len(self.tokens) <= len(self.blocks) * BLOCK_TOKENS

    def run_around(self, end: int) -> range:
        """What a chunk that ended here would cut in two. An empty range at `end` if nothing."""
        return next((run for run in self.whole_runs if run.start < end < run.stop), range(end, end))

    def missing(self, computed: int) -> Iterator[Piece]:
        """Pieces with rows after so many tokens whose embedding has not arrived."""
        return (piece for piece in self.pieces if not piece.arrived and piece.ranges[-1].stop > computed)
