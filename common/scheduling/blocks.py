"""Accounts for a pool of KV blocks, and caches full ones by the prefix that they end."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

BLOCK_TOKENS = 16
ROWS_PER_PAGE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def embedding_pages(rows: int) -> int:
    return -(-rows // ROWS_PER_PAGE)


class BlockPool:
    """A block is free, used by requests, or cached. When none is free, the longest unused cached one goes."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(reversed(range(total)))  # a stack, so that as little memory as possible is touched
        self._users: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return self.total - self.available

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest run of these keys."""
        blocks = []
        for key in keys:
            if key not in self._block_by_key:
                break
            blocks.append(self._block_by_key[key])
        return blocks

    def fits(self, count: int, prefix: list[int], released: list[int]) -> bool:
        """Whether `take` would succeed after a `release` of these blocks."""
        freed = {block for block, users in Counter(released).items() if users == self._users[block]}
        return count - sum(block in self._users and block not in freed for block in prefix) <= self.available + len(
            freed
        )

    def take(self, count: int, prefix: Iterable[int] = ()) -> list[int] | None:
        """`count` blocks, starting with a matched prefix. None, with nothing changed, if they do not fit."""
        blocks = list(prefix)
        if count - sum(block in self._users for block in blocks) > self.available:
            return None
        for block in blocks:
            self._cached.pop(block, None)
        new = [self._free.pop() if self._free else self._evict() for _ in range(count - len(blocks))]
        blocks += sorted(new)  # neighbours in rising order are handed over in one copy
        for block in blocks:
            self._users[block] = self._users.get(block, 0) + 1
        return blocks

    def hold(self, blocks: list[int]) -> None:
        """Keep blocks that are in use until one more `release`."""
        for block in blocks:
            self._users[block] += 1

    def publish(self, block: int, key: bytes) -> None:
        """Let later requests match a block that is now completely computed."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is useless without its head, so the tail goes first
            self._users[block] -= 1
            if self._users[block] == 0:
                del self._users[block]
                if block in self._key_by_block:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_by_key[self._key_by_block.pop(block)]
        return block
