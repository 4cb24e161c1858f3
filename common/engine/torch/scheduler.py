"""Decides which sequences hold memory, what the next step computes, and who gives way when the pool is full.

A prompt holds KV blocks only while it has something to compute. When it comes to a missing embedding it is parked:
its blocks go to the prefix cache, where it finds them again when the embedding has arrived.
"""

import math
from array import array
from collections import Counter
from collections.abc import Container

import msgspec

from common.scheduling.aging import PriorityAging, step_tokens
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool
from common.scheduling.fair_queue import FairQueue
from common.scheduling.memory import can_all_finish, gives_way_to_prompt, preemption_order
from common.scheduling.page_queue import PageQueue
from common.scheduling.prefix import reusable_blocks
from common.scheduling.sequence import Sequence
from common.scheduling.snapshots import Snapshots
from common.scheduling.tenant import Priority


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    is_prompt: bool = True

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
        state_blocks: int = 0,
    ) -> None:
        """A token that attends to `doubling_tokens` others takes twice as long as the first."""
        self.pool = pool
        self._snapshots = Snapshots(pool, state_blocks)
        self.pages = PageQueue(embeddings)
        self.queue = FairQueue[Sequence]()
        self.running: dict[Sequence, None] = {}
        """Sequences that hold blocks. Some wait for KV, or for another node to take theirs."""
        self.parked: set[Sequence] = set()
        self._chunk_tokens = chunk_tokens
        self._max_batch = max_batch
        self._doubling_tokens = doubling_tokens
        self._aging = PriorityAging()
        self._in_step: dict[Sequence, Chunk] = {}

    def add(self, sequence: Sequence) -> None:
        self.queue.add(sequence, sequence.tenant, sequence.cost, sequence.arrival_ns)
        if sequence.pieces:
            self._look_up(sequence)

    def wake(self, sequence: Sequence) -> None:
        """One of its embeddings has arrived."""
        if sequence in self.parked and sequence.computable:
            self.parked.remove(sequence)
            self.queue.requeue(sequence)

    def admit(self) -> list[Sequence]:
        """Give the next sequences all the blocks that they can use at once, so that none waits while it holds some."""
        admitted = []
        while sequence := self._next():
            self._look_up(sequence)
            if sequence in self.parked:
                continue
            if not self._has_room(sequence, []):
                break
            self._give_blocks(sequence)
            sequence.is_partial = sequence.awaits_encoder
            self.queue.admit(sequence)
            self.running[sequence] = None
            admitted.append(sequence)
        return admitted

    def confirm(self, sequence: Sequence) -> None:
        """Its KV has come from another node, and is good."""
        self._advance(sequence, sequence.initial_length)

    def evict(self) -> list[Sequence]:
        """Sequences that must be released, so that a more urgent one can be admitted. Their KV stays in the cache."""
        head = self._next()
        if head is None:
            return []
        most_urgent = self.queue.waiting[0].priority
        return self.queue.evict(
            head, lambda each: gives_way_to_prompt(each.priority, each.is_streaming, most_urgent), self._has_room
        )

    def grow(self) -> Sequence | None:
        """Find a block for each stream that needs one. Returns a sequence that must be released before the next call.

        An Interactive stream that can take no other's block sits the step out.
        """
        needy = [sequence for sequence in self.running if sequence.needs_block and sequence.can_stream]
        if len(needy) > self.pool.available:
            needy = sorted(needy, key=self._by_right_to_stay().index)
        are_all_safe = self._can_all_finish({sequence: 1 for sequence in needy if _is_protected(sequence)})
        for sequence in needy:
            if not are_all_safe and not self._is_safe(sequence, 1):
                unstarted = [each for each in self.running if _is_protected(each) and not each.is_streaming]
                if unstarted and self._is_safe(sequence, 1, without=unstarted):
                    return unstarted[-1]
            elif self.pool.available:
                sequence.blocks.extend(self.pool.take(1) or ())
            elif not (_is_protected(last := self._by_right_to_stay()[-1]) and last.is_streaming):
                return last
        return None

    def plan(self, prefill_budget: float = math.inf) -> list[Chunk]:
        """Every stream that has its block gets a token.

        Prompts share `prefill_budget` while any but Background is streaming, and otherwise a whole chunk.
        """
        chunks = [
            Chunk(each, each.computed, each.computed + 1, False) for each in self.running if each.is_ready_to_stream
        ]
        others = self.running if len(chunks) < len(self.running) else ()
        if prompts := [sequence for sequence in others if sequence.computable]:
            has_streams = any(chunk.sequence.priority is not Priority.BACKGROUND for chunk in chunks)
            budget = int(min(prefill_budget, self._chunk_tokens)) if has_streams else self._chunk_tokens
            for chunk in self._share_out(prompts, budget, has_streams):
                self._snapshots.plan(chunk.sequence, chunk.end)
                chunks.append(chunk)
        self._in_step = {chunk.sequence: chunk for chunk in chunks}
        return chunks

    def apply(self, undone: Container[Sequence] = ()) -> list[Chunk]:
        """End the step. Returns the chunks whose sequences were not released meanwhile."""
        chunks, self._in_step = self._in_step, {}
        kept = []
        for sequence, chunk in chunks.items():
            is_done = sequence not in undone
            if is_done and (chunk.is_prompt or chunk.end % BLOCK_TOKENS == 0):
                self._advance(sequence, chunk.end)
            elif is_done:  # no block has filled
                sequence.computed = chunk.end
            if chunk.is_prompt:
                self._snapshots.apply(sequence, is_done)
            if sequence not in self.running:
                self._free(sequence)
                continue
            kept.append(chunk)
            if chunk.is_prompt and sequence.computed == sequence.initial_length:
                self.pages.release(sequence)
            elif sequence.is_partial and not _held_computable(sequence):
                self._give_back_blocks(sequence)
        return kept

    def release(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        self.running.pop(sequence, None)
        self.parked.discard(sequence)
        if sequence not in self._in_step:  # or the step is using its memory, and `apply` frees it
            self._free(sequence)

    def _look_up(self, sequence: Sequence) -> None:
        """Find how much of a waiting sequence is cached. Parks it if a missing embedding comes next."""
        prefix, _ = self._snapshots.usable(sequence, self._match(sequence))
        if len(prefix) < sequence.computed // BLOCK_TOKENS:  # in so full a pool, it could be lost after every piece
            sequence.overlaps = False
        sequence.computed = len(prefix) * BLOCK_TOKENS
        self.pages.want(sequence)
        if sequence.duty.prefills and not sequence.computable:
            self._park(sequence)

    def _give_blocks(self, sequence: Sequence) -> None:
        matched, size = self._match(sequence), self._snapshots.size
        prefix, snapshot = self._snapshots.usable(sequence, matched)
        blocks = self.pool.take(len(snapshot) + sequence.first_blocks, snapshot + prefix) or []
        sequence.blocks = array("i", blocks[len(snapshot) :])
        self._snapshots.begin(sequence, self.pool.take(size) or [], snapshot, len(matched) * BLOCK_TOKENS)

    def _park(self, sequence: Sequence) -> None:
        self.queue.suspend(sequence)
        self.parked.add(sequence)

    def _give_back_blocks(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._snapshots.keep(sequence)
        self._snapshots.release(sequence)
        self.pool.release(sequence.blocks.tolist())
        sequence.blocks = array("i")
        self._park(sequence)
        self.wake(sequence)

    def _by_right_to_stay(self) -> list[Sequence]:
        """By priority, and within one, streams before sequences that have no token here yet."""
        oldest_first = sorted(self.running, key=lambda each: each.arrival_ns)
        ranked = preemption_order(oldest_first, lambda each: each.tenant)
        return sorted(ranked, key=lambda each: (-each.priority, not each.is_streaming))

    def _share_out(self, prompts: list[Sequence], budget: int, has_streams: bool) -> list[Chunk]:
        """A step serves the prompts of one priority, so that less urgent tokens do not lengthen it.

        Half the budget goes in the order of the queue, so that none starves, and the rest to the shortest first.
        Beside streams, a token uses more of the budget the longer its context is.
        """
        priority = self._aging.take({sequence.priority for sequence in prompts})
        budget = step_tokens(budget, priority)
        ready = {
            sequence: min(_held_computable(sequence), self._snapshots.next_point(sequence) - sequence.computed)
            for sequence in prompts
            if sequence.priority is priority
        }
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
        return [
            Chunk(each, each.computed, each.run_around(each.computed + count).stop) for each, count in shares.items()
        ]

    def _match(self, sequence: Sequence) -> list[int]:
        return self.pool.match(sequence.keys.extend(sequence.tokens)[: reusable_blocks(sequence.initial_length)])

    def _advance(self, sequence: Sequence, computed: int) -> None:
        """Answers are cached like prompts, because the next turn's prompt holds them."""
        keys = sequence.keys.extend(sequence.tokens)
        for index in range(sequence.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], keys[index])
        sequence.computed = computed

    def _next(self) -> Sequence | None:
        """An Interactive sequence that only has to wait for other Interactive ones does not hold up the rest."""
        head = self.queue.next()
        if head and not self._is_safe(head, head.first_blocks):
            return self.queue.next(most=Priority.NORMAL)
        return head

    def _has_room(self, sequence: Sequence, leaving: list[Sequence]) -> bool:
        """Each sequence that will grow keeps one block spare, so that admission preempts nobody."""
        gone = set(leaving)
        staying = [other for other in self.running if _will_stream(other) and other not in gone]
        spare = sum(other.blocks_to_come > 0 for other in staying)
        released = [block for other in leaving for block in (*other.blocks, *other.state.held)]
        prefix, snapshot = self._snapshots.usable(sequence, self._match(sequence))
        count = sequence.first_blocks + self._snapshots.size + len(snapshot) + spare
        return (
            (len(staying) < self._max_batch or not sequence.duty.decodes or sequence.awaits_encoder)
            and self.pool.fits(count, prefix + snapshot, released)
            and self._is_safe(sequence, sequence.first_blocks)
        )

    def _is_safe(self, sequence: Sequence, count: int, without: Container[Sequence] = ()) -> bool:
        """Whether it may take so many more blocks. One that several share counts for each, to be on the safe side."""
        if sequence.priority is not Priority.INTERACTIVE or not sequence.duty.decodes or sequence.awaits_encoder:
            return True
        return self._can_all_finish({sequence: count}, without)

    def _can_all_finish(self, taking: dict[Sequence, int], without: Container[Sequence] = ()) -> bool:
        """Whether the protected sequences could, once these have taken so many more blocks."""
        if not taking:
            return True
        demands, state = [], self._snapshots.size
        for sequence in {each: 0 for each in self.running if _is_protected(each) and each not in without} | taking:
            count = taking.get(sequence, 0)
            demands.append((sequence.blocks_to_come - count, len(sequence.blocks) + count + state))
        return can_all_finish(self.pool.total, demands)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks.tolist())
        self._snapshots.release(sequence)
        self.pages.release(sequence)


def _held_computable(sequence: Sequence) -> int:
    """More embeddings may have arrived than it has blocks for."""
    return min(sequence.computable, sequence.run_around(len(sequence.blocks) * BLOCK_TOKENS).start - sequence.computed)


def _will_stream(running: Sequence) -> bool:
    return running.duty.decodes and not running.is_partial


def _is_protected(running: Sequence) -> bool:
    """Whether it will grow in this pool, and may not be preempted once it streams."""
    return running.priority is Priority.INTERACTIVE and _will_stream(running)
