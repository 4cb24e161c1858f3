"""Decides which prompts get blocks, and which of their tokens the next step computes."""

from collections import Counter
from dataclasses import dataclass

from common.scheduling.aging import PriorityAging, step_tokens
from common.scheduling.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from common.scheduling.fair_queue import FairQueue
from common.scheduling.prefix import reusable_blocks
from common.scheduling.tenant import Priority
from prefill_node.prompt import Prompt


@dataclass(frozen=True)
class Chunk:
    prompt: Prompt
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == len(self.prompt.tokens)


class PrefillScheduler:
    def __init__(self, pool: BlockPool, embeddings: BlockPool, chunk_tokens: int) -> None:
        self.pool = pool
        self.embeddings = embeddings
        self.queue = FairQueue[Prompt]()
        self.running: dict[Prompt, None] = {}
        """Prompts that hold blocks, until `release`: their KV may still be on its way to decode."""
        self._chunk_tokens = chunk_tokens
        self._in_step: set[Prompt] = set()
        self._aging = PriorityAging()

    def add(self, prompt: Prompt) -> None:
        self.queue.add(prompt, prompt.tenant, 0 if prompt.is_resumed else len(prompt.tokens), prompt.arrival_ns)

    def admit(self) -> list[Prompt]:
        """Give the next prompts all their blocks and embedding pages at once, so that none can stall halfway."""
        admitted = []
        while prompt := self.queue.next():
            prefix = self._match(prompt)
            has_pages = _pages_needed(prompt) <= self.embeddings.available
            blocks = self.pool.take(blocks_for(len(prompt.tokens)), prefix) if has_pages else None
            if blocks is None:
                break
            prompt.blocks = blocks
            for piece in prompt.missing():
                piece.pages = self.embeddings.take(piece.page_count) or []
            self.queue.admit(prompt)
            self.running[prompt] = None
            admitted.append(prompt)
        return admitted

    def evict(self) -> list[Prompt]:
        """Background prompts that must give their memory to an Interactive one. Their chunks stay in the cache."""

        def makes_room(urgent: Prompt, leaving: list[Prompt]) -> bool:
            prefix = self._match(urgent)
            pages = self.embeddings.available + sum(len(piece.pages) for each in leaving for piece in each.pieces)
            released = [block for each in leaving for block in each.blocks]
            return _pages_needed(urgent) <= pages and self.pool.fits(blocks_for(len(urgent.tokens)), prefix, released)

        return self.queue.evict(makes_room)

    def plan(self, least: Priority = Priority.BACKGROUND) -> list[Chunk]:
        """A step serves one priority, so that less urgent tokens do not lengthen it.

        Half the budget goes in the order of the queue, so that none starves, and the rest to the shortest first.
        """
        if self.queue.evicted:  # an Interactive prompt is about to be admitted
            least = Priority.NORMAL
        ready = {p: count for p in self.running if p.tenant.priority >= least and (count := p.computable())}
        if not ready:
            return []
        priority = self._aging.take({prompt.tenant.priority for prompt in ready})
        queue = sorted((prompt for prompt in ready if prompt.tenant.priority is priority), key=self.queue.rank)
        shares: Counter[Prompt] = Counter()
        shortest = sorted(queue, key=ready.__getitem__)
        tokens = step_tokens(self._chunk_tokens, priority)
        for order, budget in ((queue, max(1, tokens // 2)), (shortest, tokens)):
            budget -= shares.total()
            for prompt in order:
                if extra := min(budget, ready[prompt] - shares[prompt]):
                    shares[prompt] += extra
                    budget -= extra
        self._in_step = set(shares)
        return [Chunk(prompt, prompt.computed, prompt.computed + count) for prompt, count in shares.items()]

    def apply(self, chunks: list[Chunk], succeeded: bool = True) -> list[Chunk]:
        """End a step. Returns the chunks whose prompts were not released meanwhile."""
        self._in_step.clear()
        for chunk in chunks:
            prompt = chunk.prompt
            if succeeded:
                prompt.computed = chunk.end
                for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
                    self.pool.publish(prompt.blocks[index], prompt.block_keys[index])
            if prompt not in self.running:
                self.pool.release(prompt.blocks)
            if prompt not in self.running or prompt.computed == len(prompt.tokens):
                self._free_embeddings(prompt)
        return [chunk for chunk in chunks if chunk.prompt in self.running]

    def release(self, prompt: Prompt) -> None:
        self.queue.remove(prompt)
        if prompt not in self.running:
            return
        del self.running[prompt]
        if prompt not in self._in_step:  # or the step is writing to its blocks, and `apply` frees them
            self.pool.release(prompt.blocks)
            self._free_embeddings(prompt)

    def _match(self, prompt: Prompt) -> list[int]:
        prefix = self.pool.match(prompt.block_keys[: reusable_blocks(len(prompt.tokens))])
        prompt.computed = len(prefix) * BLOCK_TOKENS
        return prefix

    def _free_embeddings(self, prompt: Prompt) -> None:
        for piece in reversed(prompt.pieces):  # so that the next prompt's pages are consecutive again
            self.embeddings.release(piece.pages)
            piece.pages = []


def _pages_needed(prompt: Prompt) -> int:
    return sum(piece.page_count for piece in prompt.missing())
