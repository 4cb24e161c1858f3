"""Decides which prompts get blocks, and which of their tokens the next step computes."""

from bisect import insort
from dataclasses import dataclass

from common.engine.blocks import BLOCK_TOKENS, BlockPool, blocks_for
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
        self.waiting: list[Prompt] = []
        self.running: dict[Prompt, None] = {}
        """Prompts that hold blocks, until `release`: their KV may still be on its way to decode."""
        self._chunk_tokens = chunk_tokens
        self._in_step: set[Prompt] = set()

    def add(self, prompt: Prompt) -> None:
        insort(self.waiting, prompt, key=lambda other: other.arrival_ns)

    def admit(self) -> list[Prompt]:
        """Give the oldest prompts all their blocks and embedding pages at once, so that none can stall halfway."""
        admitted = []
        while self.waiting:
            prompt = self.waiting[0]
            reusable = (len(prompt.tokens) - 1) // BLOCK_TOKENS  # the last token is computed, for its logits
            prefix = self.pool.match(prompt.block_keys[:reusable])
            prompt.computed = len(prefix) * BLOCK_TOKENS
            has_pages = sum(piece.page_count for piece in prompt.missing()) <= self.embeddings.available
            blocks = self.pool.take(blocks_for(len(prompt.tokens)), prefix) if has_pages else None
            if blocks is None:
                break
            prompt.blocks = blocks
            for piece in prompt.missing():
                piece.pages = self.embeddings.take(piece.page_count) or []
            self.running[self.waiting.pop(0)] = None
            admitted.append(prompt)
        return admitted

    def plan(self) -> list[Chunk]:
        """Half the budget goes to the oldest prompt, so none starves, and the rest to the shortest first."""
        ready = {prompt: count for prompt in self.running if (count := prompt.computable())}
        if not ready:
            return []
        oldest = next(iter(ready))
        shares = {oldest: min(ready[oldest], max(1, self._chunk_tokens // 2))}
        budget = self._chunk_tokens - shares[oldest]
        for prompt in sorted(ready, key=ready.__getitem__):
            if extra := min(budget, ready[prompt] - shares.get(prompt, 0)):
                shares[prompt] = shares.get(prompt, 0) + extra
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
        if prompt not in self.running:
            self.waiting.remove(prompt)
            return
        del self.running[prompt]
        if prompt not in self._in_step:  # or the step is writing to its blocks, and `apply` frees them
            self.pool.release(prompt.blocks)
            self._free_embeddings(prompt)

    def _free_embeddings(self, prompt: Prompt) -> None:
        for piece in reversed(prompt.pieces):  # so that the next prompt's pages are consecutive again
            self.embeddings.release(piece.pages)
            piece.pages = []
