"""Prefix caching for recurrent layers, whose state cannot be cut back to an earlier token as KV can.

A prompt can go on only from a snapshot: a copy of the state at the end of a cached block. Snapshots are cached in the
KV pool, like blocks. Each is as large as the KV of many tokens, so one is taken only where another prompt may part.
"""

from common.scheduling.blocks import BLOCK_TOKENS, BlockPool
from common.scheduling.prefix import reusable_blocks
from common.scheduling.sequence import RecurrentState, Sequence

_LEAST_GAIN_TOKENS = 64
_TAIL_TOKENS = 16  # a template's last tokens, such as an opening of reasoning, are not in the next turn's prompt


class Snapshots:
    def __init__(self, pool: BlockPool, size: int) -> None:
        """A state takes `size` blocks. With 0, the model has none, and this does nothing."""
        self._pool, self.size = pool, size

    def usable(self, sequence: Sequence, prefix: list[int]) -> tuple[list[int], list[int]]:
        """As much of a cached prefix as the sequence can begin with, and the snapshot at its end."""
        if not self.size or not sequence.duty.prefills:  # then its state comes with the hand-off
            return prefix, []
        for count in range(len(prefix), 0, -1):
            if snapshot := self._cached(sequence, count * BLOCK_TOKENS):
                return prefix[:count], snapshot
        return [], []

    def begin(self, sequence: Sequence, blocks: list[int], restored: list[int], shared_tokens: int) -> None:
        """It will take snapshots where it parts from a cached prompt, after its media, and near the prompt's end."""
        sequence.state = RecurrentState(blocks, restored)
        if not self.size or not sequence.duty.prefills:
            return
        media_end = sequence.pieces[-1].ranges[-1].stop if sequence.pieces else 0
        last, latest = reusable_blocks(sequence.initial_length - _TAIL_TOKENS) * BLOCK_TOKENS, sequence.computed
        for point in sorted((shared_tokens, min(last, media_end // BLOCK_TOKENS * BLOCK_TOKENS), last)):
            if point - latest >= _LEAST_GAIN_TOKENS:
                sequence.state.snapshot_points.append(latest := point)

    def next_point(self, sequence: Sequence) -> int:
        """Its next chunk goes no further."""
        later = (point for point in sequence.state.snapshot_points if point > sequence.computed)
        return next(later, sequence.initial_length)

    def plan(self, sequence: Sequence, end: int) -> None:
        if end in sequence.state.snapshot_points and not self._cached(sequence, end):
            sequence.state.saved = self._pool.take(self.size) or []

    def apply(self, sequence: Sequence, is_done: bool) -> None:
        state = sequence.state
        if is_done:
            self._publish(sequence, state.saved)
            self._pool.release(state.restored)
            state.restored = []
        self._pool.release(state.saved)
        state.saved = []

    def keep(self, sequence: Sequence) -> None:
        """It is about to be parked. Its state stays in the cache with its blocks."""
        if sequence.computed % BLOCK_TOKENS == 0 and not sequence.state.restored:
            self._publish(sequence, sequence.state.blocks)

    def release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.state.held)
        sequence.state = RecurrentState()

    def _cached(self, sequence: Sequence, tokens: int) -> list[int]:
        blocks = self._pool.match(self._key(sequence, tokens, index) for index in range(self.size))
        return blocks if len(blocks) == self.size else []

    def _publish(self, sequence: Sequence, blocks: list[int]) -> None:
        for index, block in enumerate(blocks):
            self._pool.publish(block, self._key(sequence, sequence.computed, index))

    def _key(self, sequence: Sequence, tokens: int, index: int) -> bytes:
        return sequence.keys.extend(sequence.tokens)[tokens // BLOCK_TOKENS - 1] + index.to_bytes(4)
