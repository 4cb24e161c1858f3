"""Which prompts have room in a language node's embedding pool. Only their pieces are sent to encoders.

A prompt gets pages for all the pieces that it lacks at once, and never waits while it holds some.
"""

from collections import Counter

from common.scheduling.blocks import BlockPool
from common.scheduling.fair_queue import FairQueue
from common.scheduling.sequence import Piece, Sequence


class PageQueue:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self._queue = FairQueue[Sequence]()
        self._short: dict[Sequence, None] = {}  # they hold pages, but the cache has since lost a part of their prefix

    def want(self, sequence: Sequence) -> None:
        """Ask for pages for those of its pieces after `computed` that have none."""
        if not _lacking(sequence):
            return
        if sequence not in self._queue:
            cost = 0 if sequence.is_resumed else _page_count(sequence)
            self._queue.add(sequence, sequence.tenant, cost, sequence.arrival_ns)
        elif sequence in self._queue.admitted:
            self._short[sequence] = None

    def admit(self) -> dict[Sequence, list[int]]:
        """The pieces that have now got pages, by their index."""
        given = {}
        for sequence in list(self._short):
            if self._has_room(sequence, []):
                del self._short[sequence]
                given[sequence] = self._give(sequence)
        while (head := self._queue.next()) and self._has_room(head, []):
            self._queue.admit(head)
            given[head] = self._give(head)
        return {sequence: pieces for sequence, pieces in given.items() if pieces}

    def evict(self) -> list[Sequence]:
        """Prompts that must start again: for want of further pages, or to leave theirs to one with a better right."""
        short, self._short = list(self._short), {}
        head = self._queue.next()
        if short or head is None:
            return short
        held = Counter(holder.tenant for holder in self._queue.admitted)
        own_share = (held[head.tenant] + 1) / head.tenant.weight

        def gives_way(holder: Sequence) -> bool:
            if holder.priority is not head.priority:  # also once encoded, since it may wait long for a batch place
                return holder.priority < head.priority
            return holder.awaits_encoder and (held[holder.tenant] - 1) / holder.tenant.weight >= own_share

        return self._queue.evict(head, gives_way, self._has_room)

    def release(self, sequence: Sequence) -> None:
        """Does nothing for a sequence that is not here."""
        if sequence in self._queue:
            self._queue.remove(sequence)
            self._short.pop(sequence, None)
            for piece in reversed(sequence.pieces):  # so that the next prompt's pages are consecutive again
                self.pool.release(piece.pages)
                piece.pages = []

    def _give(self, sequence: Sequence) -> list[int]:
        lacking = set(_lacking(sequence))
        indexes = [index for index, piece in enumerate(sequence.pieces) if piece in lacking]
        for index in indexes:
            piece = sequence.pieces[index]
            piece.pages = self.pool.take(piece.page_count) or []
        return indexes

    def _has_room(self, sequence: Sequence, leaving: list[Sequence]) -> bool:
        released = sum(len(piece.pages) for other in leaving for piece in other.pieces)
        return _page_count(sequence) <= self.pool.available + released


def _lacking(sequence: Sequence) -> list[Piece]:
    return [piece for piece in sequence.missing(sequence.computed) if not piece.pages]


def _page_count(sequence: Sequence) -> int:
    return sum(piece.page_count for piece in _lacking(sequence))
