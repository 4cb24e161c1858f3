"""Decides which sequences hold memory, what the next step computes, and who gives way when the pool is full."""

import math
from collections import Counter
from typing import NamedTuple

from common.scheduling.aging import PriorityAging, step_tokens
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool
from common.scheduling.fair_queue import FairQueue
from common.scheduling.memory import can_all_finish, preemption_order
from common.scheduling.prefix import reusable_blocks
from common.scheduling.sequence import Sequence
from common.scheduling.tenant import Priority


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_prompt(self) -> bool:
        return self.start < self.sequence.initial_length

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        embeddings: BlockPool,
        chunk_tokens: int,
        max_batch: int,
        doubling_tokens: float = math.inf,
    ) -> None:
        """A token that attends to `doubling_tokens` others takes twice as long as the first."""
        self.pool = pool
        self.embeddings = embeddings
        self.queue = FairQueue[Sequence]()
        self.running: dict[Sequence, None] = {}
        """Sequences that hold blocks. Some wait for embeddings or KV, or for another node to take their KV."""
        self._chunk_tokens = chunk_tokens
        self._max_batch = max_batch
        self._doubling_tokens = doubling_tokens
        self._aging = PriorityAging()
        self._in_step: dict[Sequence, Chunk] = {}

    def add(self, sequence: Sequence) -> None:
        self.queue.add(sequence, sequence.tenant, sequence.cost, sequence.arrival_ns)

    def admit(self) -> list[Sequence]:
        """Give the next prompts all their blocks and embedding pages at once, so that none can stall halfway."""
        admitted = []
        while (sequence := self._next()) and self._has_room(sequence, []):
            prefix = self._match(sequence)
            sequence.blocks = self.pool.take(sequence.first_blocks, prefix) or []
            sequence.computed = len(prefix) * BLOCK_TOKENS
            for piece in sequence.missing(sequence.computed):
                piece.pages = self.embeddings.take(piece.page_count) or []
            self.queue.admit(sequence)
            self.running[sequence] = None
            admitted.append(sequence)
        return admitted

    def confirm(self, sequence: Sequence) -> None:
        """Its KV has come from another node, and is good."""
        self._advance(sequence, sequence.initial_length)

    def evict(self) -> list[Sequence]:
        """Background sequences that must give their place to an Interactive one. Their KV stays in the cache."""
        return self.queue.evict(self._has_room)

    def plan(
        self, least: Priority = Priority.BACKGROUND, prefill_budget: float = math.inf
    ) -> tuple[list[Chunk], list[Sequence]]:
        """The next step, and the sequences that were released to make room for it.

        Every stream gets a token. Prompts share `prefill_budget` while any but Background is streaming, and
        otherwise a whole chunk. Prompts below `least` wait. Streams do so only while all work is below it.
        """
        staying = [sequence for sequence in self.running if sequence not in self.queue.evicted]
        streams = [sequence for sequence in staying if sequence.can_stream]
        # After an eviction, an Interactive sequence is about to be admitted.
        least_prompt = max(least, Priority.NORMAL) if self.queue.evicted else least
        prompts = [sequence for sequence in staying if sequence.priority >= least_prompt and sequence.computable]
        if not prompts and all(sequence.priority < least for sequence in (*streams, *self.queue.heads().values())):
            return [], []
        streams, preempted = self._grow(streams)
        chunks = [Chunk(sequence, sequence.computed, sequence.computed + 1) for sequence in streams]
        if prompts := [sequence for sequence in prompts if sequence in self.running]:
            has_streams = any(sequence.priority is not Priority.BACKGROUND for sequence in streams)
            budget = int(min(prefill_budget, self._chunk_tokens)) if has_streams else self._chunk_tokens
            chunks += self._share_out(prompts, budget, has_streams)
        self._in_step = {chunk.sequence: chunk for chunk in chunks}
        return chunks, preempted

    def apply(self, succeeded: bool = True) -> list[Chunk]:
        """End the step. Returns the chunks whose sequences were not released meanwhile."""
        chunks, self._in_step = self._in_step, {}
        for sequence, chunk in chunks.items():
            if succeeded:
                self._advance(sequence, chunk.end)
            if sequence not in self.running:
                self._free(sequence)
            elif sequence.computed == sequence.initial_length:
                self._free_embeddings(sequence)
        return [chunk for sequence, chunk in chunks.items() if sequence in self.running]

    def release(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        if sequence in self.running:
            del self.running[sequence]
            if sequence not in self._in_step:  # or the step is writing to its blocks, and `apply` frees them
                self._free(sequence)

    def _grow(self, streams: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Find a block for each stream that needs one. Returns those that can run, and those that were released.

        A stream that can take no other's block gives up its own, or if it is Interactive sits the step out.
        """
        if sum(sequence.needs_block for sequence in streams) > self.pool.available:
            streams = preemption_order(sorted(streams, key=lambda each: each.arrival_ns), lambda each: each.tenant)
        batch, preempted = [], []
        for sequence in streams:  # victims come off its end meanwhile
            if sequence.needs_block and self._is_safe(sequence, 1):
                while not self.pool.available and sequence not in preempted:
                    victim = self._take_victim(sequence, streams)
                    if victim is None:
                        break
                    preempted.append(victim)
                    self.release(victim)
                if sequence not in preempted:
                    sequence.blocks += self.pool.take(1) or []
            if not sequence.needs_block:
                batch.append(sequence)
        return batch, preempted

    def _take_victim(self, needy: Sequence, streams: list[Sequence]) -> Sequence | None:
        """The last of `streams`, or an unfinished prompt of a lower priority if that is no more urgent.

        No prompt gives way to its own priority, so each has a token before it is preempted and makes progress.
        """
        prompts = (
            each for each in reversed(self.running) if each.duty.prefills and each.computed < each.initial_length
        )
        prompt = min(prompts, key=lambda each: each.priority, default=None)
        if prompt and prompt.priority < needy.priority and prompt.priority <= streams[-1].priority:
            return prompt
        return None if _is_protected(streams[-1]) else streams.pop()

    def _share_out(self, prompts: list[Sequence], budget: int, has_streams: bool) -> list[Chunk]:
        """A step serves the prompts of one priority, so that less urgent tokens do not lengthen it.

        Half the budget goes in the order of the queue, so that none starves, and the rest to the shortest first.
        Beside streams, a token uses more of the budget the longer its context is.
        """
        priority = self._aging.take({sequence.priority for sequence in prompts})
        budget = step_tokens(budget, priority)
        ready = {sequence: sequence.computable for sequence in prompts if sequence.priority is priority}
        in_order = sorted(ready, key=self.queue.rank)
        shortest_first = sorted(in_order, key=ready.__getitem__)
        shares, spent = Counter[Sequence](), 0.0
        for order, limit in ((in_order, max(1, budget // 2)), (shortest_first, budget)):
            for sequence in order:
                token_cost = 1 + sequence.computed / self._doubling_tokens if has_streams else 1
                extra = min(math.ceil((limit - spent) / token_cost), ready[sequence] - shares[sequence])
                if extra > 0:
                    shares[sequence] += extra
                    spent += token_cost * extra
        return [Chunk(sequence, sequence.computed, sequence.computed + count) for sequence, count in shares.items()]

    def _match(self, sequence: Sequence) -> list[int]:
        return self.pool.match(sequence.keys.extend(sequence.tokens)[: reusable_blocks(sequence.initial_length)])

    def _advance(self, sequence: Sequence, computed: int) -> None:
        """Answers are cached like prompts, because the next turn's prompt holds them."""
        for index in range(sequence.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.keys.extend(sequence.tokens)[index])
        sequence.computed = computed

    def _next(self) -> Sequence | None:
        """An Interactive sequence that only has to wait for other Interactive ones does not hold up the rest."""
        head = self.queue.next()
        if head and not self._is_safe(head, head.first_blocks):
            return self.queue.next(most=Priority.NORMAL)
        return head

    def _has_room(self, sequence: Sequence, leaving: list[Sequence]) -> bool:
        """Each sequence that will grow keeps one block spare, so that admission preempts nobody."""
        gone, prefix = set(leaving), self._match(sequence)
        staying = [other for other in self.running if other.duty.decodes and other not in gone]
        spare = sum(other.blocks_to_come > 0 for other in staying)
        released_blocks = [block for other in leaving for block in other.blocks]
        released_pages = sum(len(piece.pages) for other in leaving for piece in other.pieces)
        needed_pages = sum(piece.page_count for piece in sequence.missing(len(prefix) * BLOCK_TOKENS))
        return (
            (len(staying) < self._max_batch or not sequence.duty.decodes)
            and needed_pages <= self.embeddings.available + released_pages
            and self.pool.fits(sequence.first_blocks + spare, prefix, released_blocks)
            and self._is_safe(sequence, sequence.first_blocks)
        )

    def _is_safe(self, sequence: Sequence, count: int) -> bool:
        """Whether it may take so many more blocks. One that several share counts for each, to be on the safe side."""
        if not _is_protected(sequence):
            return True
        others = (other for other in self.running if _is_protected(other) and other is not sequence)
        demands = [(other.blocks_to_come, len(other.blocks)) for other in others]
        demands.append((sequence.blocks_to_come - count, len(sequence.blocks) + count))
        return can_all_finish(self.pool.total, demands)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        self._free_embeddings(sequence)

    def _free_embeddings(self, sequence: Sequence) -> None:
        for piece in reversed(sequence.pieces):  # so that the next prompt's pages are consecutive again
            self.embeddings.release(piece.pages)
            piece.pages = []


def _is_protected(sequence: Sequence) -> bool:
    """Whether it will grow in this pool, and may not be preempted."""
    return sequence.priority is Priority.INTERACTIVE and sequence.duty.decodes
