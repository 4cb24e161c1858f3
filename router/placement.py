"""Chooses nodes, given only their ids and loads."""

import math
from collections.abc import Mapping, Sequence

from blake3 import blake3

_AFFINITY_SLACK = 1


def place_pieces(keys: Sequence[bytes], loads: Mapping[str, int]) -> list[str]:
    """An encoder for each piece: the one that its key prefers, unless that one has more than its share.

    Every router prefers the same, so a piece seen before usually finds its embedding, and the share
    spreads one image over all encoders.
    """
    loads = dict(loads)
    distinct = dict.fromkeys(keys, "")
    share = math.ceil((sum(loads.values()) + len(distinct)) / max(1, len(loads)))
    for key in distinct:
        distinct[key] = node = _preferred(key, [node for node, load in loads.items() if load < share])
        loads[node] += 1
    return [distinct[key] for key in keys]


def place_prompt(affinity: bytes, loads: Mapping[str, int]) -> str:
    """The prefill node that has probably cached this conversation, unless another is clearly less busy."""
    least = min(loads.values())
    return _preferred(affinity, [node for node, load in loads.items() if load <= least + _AFFINITY_SLACK])


def place_decode(loads: Mapping[str, int]) -> str:
    return min(loads, key=loads.__getitem__)


def _preferred(key: bytes, nodes: list[str]) -> str:
    return max(nodes, key=lambda node: blake3(key + node.encode()).digest(8))
