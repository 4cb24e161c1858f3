"""Prompts that wait for room in the ranks' embedding pools. vLLM hears of one only when it has that."""

from common.scheduling.blocks import BlockPool
from common.scheduling.fair_queue import FairQueue
from common.scheduling.sequence import Sequence


class PageQueue:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self._queue = FairQueue[Sequence]()
        self._members: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        self._members.add(sequence)
        self._queue.add(sequence, sequence.tenant, 0 if sequence.is_resumed else _pages(sequence), sequence.arrival_ns)

    def admit(self) -> list[Sequence]:
        """A prompt gets pages for all its pieces: what vLLM's cache holds now may be gone when its turn comes."""
        admitted = []
        while (sequence := self._queue.next()) and self._has_room(sequence, []):
            for piece in sequence.pieces:
                piece.pages = self.pool.take(piece.page_count) or []
            self._queue.admit(sequence)
            admitted.append(sequence)
        return admitted

    def evict(self) -> list[Sequence]:
        """Background prompts that must give their pages to an Interactive one."""
        return self._queue.evict(self._has_room)

    def release(self, sequence: Sequence) -> None:
        """Does nothing for a sequence that is not here."""
        if sequence in self._members:
            self._members.remove(sequence)
            self._queue.remove(sequence)
            self.pool.release([page for piece in sequence.pieces for page in piece.pages])
            for piece in sequence.pieces:
                piece.pages = []

    def _has_room(self, sequence: Sequence, leaving: list[Sequence]) -> bool:
        return _pages(sequence) <= self.pool.available + sum(map(_pages, leaving))


def _pages(sequence: Sequence) -> int:
    return sum(piece.page_count for piece in sequence.pieces)
