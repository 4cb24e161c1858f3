"""Where this router has lately had pieces encoded and prompts computed. It is a guess: the nodes decide."""

from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Sequence

from common.scheduling.blocks import BLOCK_TOKENS

_KEPT = 1 << 16
_HOLDERS = 3


class CacheIndex:
    """Of one role. The longest unused key is forgotten first."""

    def __init__(self) -> None:
        self._holders: OrderedDict[Hashable, tuple[str, ...]] = OrderedDict()

    def note(self, key: Hashable, node: str) -> None:
        holders = self._holders.pop(key, ())
        self._holders[key] = holders if node in holders else (node, *holders[: _HOLDERS - 1])
        if len(self._holders) > _KEPT:
            self._holders.popitem(last=False)

    def note_prefixes(self, keys: Sequence[int], node: str) -> None:
        """Only those near the start, as of a system prompt, and near the end, where the next turn parts from it."""
        for distance in (1 << power for power in range(len(keys).bit_length())):
            self.note(keys[distance - 1], node)
            self.note(keys[-distance], node)

    def holders(self, keys: Iterable[bytes], nodes: Container[str]) -> dict[bytes, str]:
        return {key: node for key in keys for node in reversed(self._holders.get(key, ())) if node in nodes}

    def cached_tokens(self, keys: Sequence[int], nodes: Container[str]) -> dict[str, int]:
        """By node, the longest prefix that it has."""
        found = ((count, self._holders.get(key, ())) for count, key in enumerate(keys, start=1))
        return {node: count * BLOCK_TOKENS for count, holders in found for node in holders if node in nodes}


def prefix_keys(
    seed: Hashable, tokens: list[int], pieces: Iterable[tuple[int, bytes]], known: Sequence[int] = ()
) -> list[int]:
    """One for each full block, going on from those `known`. A collision only costs time, so a quick hash will do."""
    media: dict[int, bytes] = {}
    for position, piece_key in pieces:
        media[position // BLOCK_TOKENS] = media.get(position // BLOCK_TOKENS, b"") + piece_key
    keys = list(known)
    key = keys[-1] if keys else hash(seed)
    for index in range(len(keys), len(tokens) // BLOCK_TOKENS):
        keys.append(key := hash((key, media.get(index), *tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])))
    return keys
