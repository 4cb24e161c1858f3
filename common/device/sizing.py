"""The rules by which a node divides its memory. `triptych up` applies them to estimates, and a node to measurements."""

from bisect import bisect_right
from dataclasses import dataclass

from common.config.settings import ENCODE_BATCH_ROWS, USUAL_EMBEDDING_BYTES
from common.scheduling.blocks import ROWS_PER_PAGE, embedding_pages

MIB, GIB = 1 << 20, 1 << 30
VLLM_BYTES = 384 * MIB
"""For vLLM's CUDA graphs and NIXL's buffers, which are made after its KV pool."""
STAGING_BYTES = 64 * MIB
"""Through which a hand-off's scattered pages go."""
SORTED_LOGITS = 1 << 22
"""The most that the sampler sorts at once."""
PROMPTS_IN_A_STEP = 64
"""As assumed when memory is measured."""
_MOST_SPARE_PAGES = 512
_PENALIZED_LOGIT_BYTES = 21  # itself, its count, a factor, a sign and two products
_SORTED_LOGIT_BYTES = 48  # a GPU's radix sort keeps several copies of the keys and of their indexes


def process_bytes(gpu_bytes: int) -> int:
    """A CUDA context and its libraries, which torch does not count. They are larger on a GPU with more cores."""
    return 256 * MIB + gpu_bytes // 160


def step_reserve_bytes(step_bytes: int) -> int:
    """A step may take more than the one that was measured.

    Graphs keep activations of their own, long histories leave partial results, and the allocator's blocks do not always
    fit. A hand-off runs beside the step.
    """
    return step_bytes * 3 // 2 + STAGING_BYTES


def sampling_bytes(logits: int) -> int:
    """At the peak of a step with so many. Beyond that, penalties keep a count of 4 bytes for each."""
    return max(_PENALIZED_LOGIT_BYTES * logits, 4 * logits + _SORTED_LOGIT_BYTES * min(logits, SORTED_LOGITS))


def encoder_pool_bytes(row_bytes: int, gpu_bytes: int | None) -> int:
    """An encoder's default. It is a cache, but must hold a large photo."""
    usual = USUAL_EMBEDDING_BYTES if gpu_bytes is None else min(USUAL_EMBEDDING_BYTES, gpu_bytes // 128)
    return max(usual, ENCODE_BATCH_ROWS * row_bytes)


@dataclass(frozen=True)
class Pools:
    """A language node's KV and embeddings compete: any token of the longest prompt may need a row."""

    row_bytes: int
    """0 if the node takes no media."""
    named_bytes: int | None
    """`--embedding-cache-size`"""
    is_on_gpu: bool = True

    def embedding_bytes(self, max_tokens: int, kv_tokens: int) -> int:
        """For the longest sequence, or for many short ones. On a CPU, pages take no memory until they are used."""
        if not self.row_bytes:
            return 0
        if self.named_bytes:
            return self.named_bytes
        pages = embedding_pages(max(max_tokens, min(kv_tokens, USUAL_EMBEDDING_BYTES // self.row_bytes)))
        pages += min(_MOST_SPARE_PAGES, pages // 4)  # each piece leaves its last page part empty
        return max(pages * ROWS_PER_PAGE * self.row_bytes, 0 if self.is_on_gpu else USUAL_EMBEDDING_BYTES)

    def kv_tokens(self, room_bytes: int, token_bytes: int, context: int) -> int:
        """The most that fit in the room together with their embeddings."""

        def size_bytes(tokens: int) -> int:
            return tokens * token_bytes + self.embedding_bytes(min(context, tokens), tokens)

        return bisect_right(range(1, room_bytes // token_bytes + 1), room_bytes, key=size_bytes)


NO_EMBEDDINGS = Pools(0, None)
