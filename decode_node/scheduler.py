"""Decides which sequences hold blocks, and which give them up when the pool is full."""

from bisect import insort
from dataclasses import dataclass, field

from common.engine.blocks import BlockPool, blocks_for


@dataclass(eq=False)
class Sequence:
    attempt: int
    arrival_ns: int
    tokens: list[int]
    prefilled: int
    """How many tokens' KV comes from prefill."""
    final_length: int
    blocks: list[int] = field(default_factory=list)
    has_kv: bool = False

    @property
    def can_run(self) -> bool:
        """It needs both its KV and the token that prefill sampled. Either may come first."""
        return self.has_kv and len(self.tokens) > self.prefilled

    @property
    def may_grow(self) -> bool:
        return len(self.blocks) < blocks_for(self.final_length - 1)  # the last token needs no KV


class DecodeScheduler:
    def __init__(self, pool: BlockPool, max_batch: int) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        """Sequences that hold blocks, oldest first. Some are still receiving their KV."""
        self._max_batch = max_batch
        self._in_step: dict[Sequence, bool] = {}  # whether each was released meanwhile

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_age)

    def admit(self) -> list[Sequence]:
        """Reserve blocks for the oldest, keeping one spare for each holder so that admission preempts nobody."""
        admitted = []
        while self.waiting and len(self.running) < self._max_batch:
            sequence = self.waiting[0]
            count = blocks_for(sequence.prefilled + 1)
            spare = sum(other.may_grow for other in self.running)
            blocks = self.pool.take(count) if count + spare <= self.pool.available else None
            if blocks is None:
                break
            sequence.blocks = blocks
            insort(self.running, self.waiting.pop(0), key=_age)
            admitted.append(sequence)
        return admitted

    def plan(self) -> tuple[list[Sequence], list[Sequence]]:
        """The batch, and the youngest sequences that were released to make room for it.

        Only one that has had a token is preempted, so every attempt makes progress.
        """
        batch = [sequence for sequence in self.running if sequence.can_run]
        preempted, index = [], 0
        while index < len(batch):
            sequence = batch[index]
            blocks = self.pool.take(1) if len(sequence.blocks) < blocks_for(len(sequence.tokens)) else []
            if blocks is None:
                preempted.append(batch.pop())
                self.release(preempted[-1])
            else:
                sequence.blocks += blocks
                index += 1
        self._in_step = dict.fromkeys(batch, False)
        return batch, preempted

    def apply(self) -> list[Sequence]:
        """End the step. Returns the sequences of its batch that were not released meanwhile."""
        batch, self._in_step = self._in_step, {}
        for sequence, released in batch.items():
            if released:
                self.pool.release(sequence.blocks)
        return [sequence for sequence, released in batch.items() if not released]

    def release(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        if sequence in self._in_step:
            self._in_step[sequence] = True  # the step is writing to its blocks, so `apply` frees them
        else:
            self.pool.release(sequence.blocks)


def _age(sequence: Sequence) -> int:
    return sequence.arrival_ns
