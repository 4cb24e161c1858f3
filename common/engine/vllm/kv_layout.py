"""What a sequence takes from vLLM's pool. Each group of layers takes its own blocks: for all tokens, for a window
of them, or for a recurrent state.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec


@dataclass(frozen=True)
class _Group:
    block_tokens: int
    block_bytes: int
    most_blocks: int
    is_state: bool

    def spanned(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)


class KvLayout:
    def __init__(self, config: Any, groups: list[Any], pool_blocks: int) -> None:
        specs = [group.kv_cache_spec for group in groups]
        self._groups = [
            _Group(
                spec.block_size,
                spec.page_size_bytes * len(group.layer_names),
                -(-spec.max_memory_usage_bytes(config) // spec.page_size_bytes),
                isinstance(spec, MambaSpec),
            )
            for group, spec in zip(groups, specs, strict=True)
        ]
        self.pool_blocks = pool_blocks
        self._lookahead: int = config.num_lookahead_tokens  # a draft model has KV for so many further tokens
        self.block_sizes = [spec.block_size if type(spec) is FullAttentionSpec else None for spec in specs]
        """Of each group that keeps all tokens."""
        self.states = [(spec.dtypes, spec.num_speculative_blocks) for spec in specs if isinstance(spec, MambaSpec)]
        """What the layout of each recurrent state depends on, besides the model and the ranks."""
        context, block_tokens = config.model_config.max_model_len, config.cache_config.block_size
        self._context: int = context
        self.max_tokens = bisect_right(range(1, context + 1), pool_blocks, key=self.blocks)
        longest = -(-context // block_tokens) * block_tokens
        self.kv_tokens: int = pool_blocks * longest // self.blocks(longest)
        self.token_bytes = sum(group.block_bytes / group.block_tokens for group in self._groups if not group.is_state)
        """On one rank."""

    def blocks(self, tokens: int) -> int:
        """The most that a sequence holds on its way to so many tokens."""
        reach = self._reach(tokens)
        return sum(
            group.most_blocks if group.is_state and tokens else min(group.spanned(reach), group.most_blocks)
            for group in self._groups
        )

    def new_blocks(self, tokens: int, further: int) -> int:
        """What it takes to go on. Windows and states also give blocks back, but not always in the same step."""
        before, after = self._reach(tokens), self._reach(tokens + further)
        return sum(group.spanned(after) - group.spanned(before) for group in self._groups)

    def spare_tokens(self, tokens: int) -> int:
        """How many further ones need no new block."""
        return min(-self._reach(tokens) % group.block_tokens for group in self._groups)

    def handoff_bytes(self, block_ids: list[list[int]]) -> int:
        """On one rank."""
        return sum(len(ids) * group.block_bytes for ids, group in zip(block_ids, self._groups, strict=False))

    def _reach(self, tokens: int) -> int:
        return tokens and min(tokens + self._lookahead, self._context)
