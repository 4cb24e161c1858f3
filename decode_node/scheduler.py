"""Decides which sequences hold blocks, and which give them up when the pool is full."""

import math
from dataclasses import dataclass, field

from common.scheduling.aging import PriorityAging
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from common.scheduling.fair_queue import FairQueue
from common.scheduling.memory import can_all_finish, preemption_order
from common.scheduling.prefix import BlockKeys, reusable_blocks
from common.scheduling.step_profile import MOST_PROMPT_TOKENS
from common.scheduling.tenant import DEFAULT_TENANT, Priority, Tenant


@dataclass(eq=False)
class Sequence:
    attempt: int
    arrival_ns: int
    tokens: list[int]
    prefilled: int
    """How many tokens it came with."""
    final_length: int
    blocks: list[int] = field(default_factory=list)
    keys: BlockKeys = field(default_factory=BlockKeys)
    computed: int = 0
    """Tokens whose KV exists."""
    has_kv: bool = False
    """Whether it waits for none from a prefill node."""
    step_tokens: int = 0
    tenant: Tenant = DEFAULT_TENANT
    is_resumed: bool = False

    @property
    def can_run(self) -> bool:
        """After a hand-off it needs both its KV and the token that prefill sampled. Either may come first."""
        return self.has_kv and len(self.tokens) > self.computed

    @property
    def is_streaming(self) -> bool:
        return len(self.tokens) > self.prefilled

    @property
    def blocks_to_come(self) -> int:
        return max(0, blocks_for(self.final_length - 1) - len(self.blocks))  # the last token needs no KV

    @property
    def needs_block(self) -> bool:
        return len(self.blocks) < blocks_for(len(self.tokens))

    @property
    def is_interactive(self) -> bool:
        return self.tenant.priority is Priority.INTERACTIVE


class DecodeScheduler:
    def __init__(self, pool: BlockPool, max_batch: int, doubling_tokens: float = math.inf) -> None:
        """A token that attends to `doubling_tokens` others takes twice as long as the first."""
        self.pool = pool
        self.queue = FairQueue[Sequence]()
        self.running: list[Sequence] = []
        """Sequences that hold blocks. Some are still receiving their KV."""
        self._max_batch = max_batch
        self._doubling_tokens = doubling_tokens
        self._aging = PriorityAging()
        self._in_step: dict[Sequence, bool] = {}  # whether each was released meanwhile

    def add(self, sequence: Sequence) -> None:
        cost = 0 if sequence.is_resumed else sequence.final_length
        self.queue.add(sequence, sequence.tenant, cost, sequence.arrival_ns)

    def admit(self) -> list[Sequence]:
        admitted = []
        while (sequence := self._next()) and self._has_room(sequence, []):
            prefix = self._match(sequence)
            sequence.blocks = self.pool.take(blocks_for(sequence.prefilled + 1), prefix) or []
            sequence.computed = len(prefix) * BLOCK_TOKENS
            self.queue.admit(sequence)
            self.running.append(sequence)
            admitted.append(sequence)
        return admitted

    def receive(self, sequence: Sequence) -> None:
        """Prefill has confirmed the KV."""
        sequence.has_kv = True
        self._advance(sequence, sequence.prefilled)

    def evict(self) -> list[Sequence]:
        """Background sequences that must give their place to an Interactive one."""
        return self.queue.evict(self._has_room)

    def plan(
        self, least: Priority = Priority.BACKGROUND, prefill_budget: int = MOST_PROMPT_TOKENS
    ) -> tuple[list[Sequence], list[Sequence]]:
        """The batch, and the sequences that were released to make room for it.

        There is none while all work is below `least`, counting those that wait for the running ones to finish.
        Only one that has had a token is preempted, so every attempt makes progress. An Interactive one never is:
        it sits the step out. Prompts get `prefill_budget` together while any but Background is streaming,
        and fewer the longer their context is.
        """
        ready = [sequence for sequence in self.running if sequence.can_run and sequence not in self.queue.evicted]
        if all(sequence.tenant.priority < least for sequence in (*ready, *self.queue.heads().values())):
            return [], []
        prompts = [sequence for sequence in ready if not sequence.is_streaming]
        ready = [sequence for sequence in ready if sequence.is_streaming]
        if sum(sequence.needs_block for sequence in ready) > self.pool.available:
            ready = preemption_order(sorted(ready, key=lambda each: each.arrival_ns), lambda each: each.tenant)
        batch, preempted = [], []
        for sequence in ready:  # victims come off its end meanwhile
            if sequence.needs_block and self._is_safe(sequence, 1):
                while not self.pool.available and not ready[-1].is_interactive and sequence not in preempted:
                    preempted.append(ready.pop())
                    self.release(preempted[-1])
                if sequence not in preempted:
                    sequence.blocks += self.pool.take(1) or []
            if not sequence.needs_block:
                sequence.step_tokens = 1
                batch.append(sequence)
        if prompts:
            has_streams = any(sequence.tenant.priority is not Priority.BACKGROUND for sequence in batch)
            batch += self._share_out(prompts, prefill_budget if has_streams else MOST_PROMPT_TOKENS, has_streams)
        self._in_step = dict.fromkeys(batch, False)
        return batch, preempted

    def apply(self, succeeded: bool = True) -> list[Sequence]:
        """End the step. Returns the sequences of its batch that were not released meanwhile."""
        batch, self._in_step = self._in_step, {}
        for sequence, released in batch.items():
            if succeeded:
                self._advance(sequence, sequence.computed + sequence.step_tokens)
            if released:
                self.pool.release(sequence.blocks)
        return [sequence for sequence, released in batch.items() if not released]

    def release(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        if sequence.blocks:
            self.running.remove(sequence)
        if sequence in self._in_step:
            self._in_step[sequence] = True  # the step is writing to its blocks, so `apply` frees them
        else:
            self.pool.release(sequence.blocks)

    def _share_out(self, prompts: list[Sequence], budget: int, has_streams: bool) -> list[Sequence]:
        first = self._aging.take({sequence.tenant.priority for sequence in prompts})
        prompts.sort(key=lambda sequence: (sequence.tenant.priority is not first, self.queue.rank(sequence)))
        for sequence in prompts:
            cost = 1 + has_streams * sequence.computed / self._doubling_tokens
            sequence.step_tokens = min(math.ceil(budget / cost), sequence.prefilled - sequence.computed)
            budget = max(0, budget - round(cost * sequence.step_tokens))
        return [sequence for sequence in prompts if sequence.step_tokens]

    def _match(self, sequence: Sequence) -> list[int]:
        return self.pool.match(sequence.keys.extend(sequence.tokens)[: reusable_blocks(sequence.prefilled)])

    def _advance(self, sequence: Sequence, computed: int) -> None:
        """Answers are cached like prompts, because the next turn's prompt holds them."""
        for index in range(sequence.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.keys.extend(sequence.tokens)[index])
        sequence.computed = computed

    def _next(self) -> Sequence | None:
        """An Interactive sequence that only has to wait for other Interactive ones does not hold up the rest."""
        head = self.queue.next()
        if head and not self._is_safe(head, blocks_for(head.prefilled + 1)):
            return self.queue.next(most=Priority.NORMAL)
        return head

    def _has_room(self, sequence: Sequence, leaving: list[Sequence]) -> bool:
        """Each holder keeps one block spare, so that admission preempts nobody."""
        count, gone = blocks_for(sequence.prefilled + 1), set(leaving)
        staying = [other for other in self.running if other not in gone]
        spare = sum(other.blocks_to_come > 0 for other in staying)
        released = [block for other in leaving for block in other.blocks]
        return (
            len(staying) < self._max_batch
            and self.pool.fits(count + spare, self._match(sequence), released)
            and self._is_safe(sequence, count)
        )

    def _is_safe(self, sequence: Sequence, count: int) -> bool:
        """A block that several share counts for each, which errs on the safe side."""
        if not sequence.is_interactive:
            return True
        others = (other for other in self.running if other.is_interactive and other is not sequence)
        demands = [(other.blocks_to_come, len(other.blocks)) for other in others]
        demands.append((sequence.blocks_to_come - count, len(sequence.blocks) + count))
        return can_all_finish(self.pool.total, demands)
