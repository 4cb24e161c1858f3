"""Chooses nodes by their ids, loads and caches. Most choices look at a few nodes, however many there are."""

import math
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from heapq import nlargest

from blake3 import blake3

_POINTS = 16  # of a node on the ring
_CHOICES = 6
_SLACK_SHARE = 0.125

LoadOf = Callable[[str], int]


class Ring:
    """Consistent hashing: all routers prefer the same nodes for a key, and a new node takes over few keys."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = sorted(ids)
        self._points = sorted((point, id_) for id_ in self._ids for point in _points(id_))

    def preferred(self, key: bytes, count: int = _CHOICES) -> list[str]:
        found: dict[str, None] = {}
        index = bisect_left(self._points, (key,))
        while len(found) < min(count, len(self._ids)):
            found[self._points[index % len(self._points)][1]] = None
            index += 1
        return list(found)

    def candidates(self, key: bytes, holders: Iterable[str], draw: int) -> list[str]:
        """The preferred node, those that hold something, and a few that the random number `draw` picks."""
        ids = self._ids
        others = ids if len(ids) <= _CHOICES else [ids[(draw >> 8 * number) % len(ids)] for number in range(_CHOICES)]
        return list(dict.fromkeys([*self.preferred(key, 1), *holders, *others]))


def place_pieces(keys: Sequence[bytes], holders: Mapping[bytes, str], ring: Ring, load: LoadOf) -> list[str]:
    """An encoder for each piece. One that has the embedding gets it however busy it is, since that costs no step.

    Any other piece goes to the first that its key prefers and that has less than its share. So another router
    usually finds the embedding too, and one image is spread over the encoders.
    """
    placed = dict(holders)
    choices = {key: ring.preferred(key) for key in keys if key not in holders}
    loads = {node: load(node) for node in {node for nodes in choices.values() for node in nodes}}
    share = math.ceil((sum(loads.values()) + len(choices)) / max(1, len(loads)))
    for key, nodes in choices.items():
        placed[key] = min(nodes, key=lambda node: max(loads[node], share - 1))
        loads[placed[key]] += 1
    return [placed[key] for key in keys]


def spare_streams(placed: Mapping[bytes, str], room: Mapping[str, int], stalling: Container[str]) -> dict[bytes, str]:
    """Moves pieces away from encoders that would stall streams. `room` is how many more each encoder may queue.

    A stream misses its target whether one piece stalls it or many. So where no harmless encoder has room, the pieces
    fill the others in the order of `room`, which every router shares, and the streams beside the rest stay smooth.
    """
    moved, left = dict(placed), dict(room)
    harmless = nlargest(len(placed), (node for node in room if node not in stalling), key=room.__getitem__)
    others = [node for node in room if node in stalling and room[node] > 0][: len(placed)]
    for key, node in placed.items():
        if node in stalling:
            choices = [*nlargest(1, harmless, key=left.__getitem__), *others]
            moved[key] = next((each for each in choices if left[each] > 0), node)
        left[moved[key]] -= 1
    return moved


def place_prompt(tokens: int, cached: Mapping[str, int], candidates: list[str], queued: LoadOf) -> str:
    """The prefill node with the fewest tokens to compute until this prompt is done.

    If no node is known to hold any of it, the preferred one may still have its earlier turns from another router.
    """
    cached = cached or {candidates[0]: tokens // 2}
    return min(candidates, key=lambda node: queued(node) - cached.get(node, 0))


def place_sequence(tokens: int, cached: Mapping[str, int], candidates: list[str], load: LoadOf) -> str:
    """The decode node with the fewest sequences, or one with hardly more that holds most of the prompt."""
    loads = {node: load(node) for node in candidates}
    most = min(loads.values()) * (1 + _SLACK_SHARE) + 1
    holders = [node for node in candidates if loads[node] <= most and 2 * cached.get(node, 0) >= tokens]
    return min(holders, key=lambda node: (-cached[node], loads[node])) if holders else min(loads, key=loads.__getitem__)


@lru_cache(maxsize=4096)
def _points(id_: str) -> list[bytes]:
    digest = blake3(id_.encode()).digest(8 * _POINTS)
    return [digest[start : start + 8] for start in range(0, len(digest), 8)]
