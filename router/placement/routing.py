"""The way that an attempt takes through the fleet."""

import secrets
from collections.abc import Hashable
from dataclasses import dataclass

import msgspec
from blake3 import blake3

from common.rpc.protocol import Role, Stage
from common.scheduling.prefix import reusable_blocks
from common.scheduling.step_profile import prefill_budget_tokens, seconds
from common.scheduling.tenant import Priority
from common.scheduling.traffic import Targets
from router.cluster.groups import NodeGroup
from router.cluster.node import Node
from router.deadlines.policy import Reservation
from router.placement.cache_index import CacheIndex, prefix_keys
from router.placement.policy import place_pieces, place_prompt, place_sequence
from router.placement.stalls import away_from_streams
from router.request import Prompt

_AFFINITY_TOKENS = 64
_BURST_TOKENS, _MUCH_SLOWER = 512, 2
_STREAM_TOKENS = 128
"""On a worker, each stream counts as so many queued tokens. Or one with a cached system prompt would get them all."""


@dataclass(frozen=True, slots=True)
class Route:
    prefill: Node
    prefill_tokens: int
    """What it probably lacks."""
    decode: Node | None
    """The same node if a worker does both. None if the first token is also the last."""
    encoders: list[Node]
    """One for each piece."""
    local_tokens: int | None
    """What the decode node probably lacks, if it should prefill that itself."""


@dataclass(frozen=True, slots=True)
class _Query:
    """What placement looks at in a prompt."""

    tokens: int
    prefix_keys: list[int]
    affinity: bytes
    draw: int


class Routing:
    def __init__(self, max_local_tokens: int, targets: Targets) -> None:
        self.max_local_tokens = max_local_tokens
        self._targets = targets
        self._known = {stage: CacheIndex() for stage in Stage}

    def route(
        self, group: NodeGroup, prompt: Prompt, output: list[int], has_decode: bool, reservation: Reservation
    ) -> Route:
        """Pairs whose transfer has lately failed are the last resort.

        Background prompts must not slow streams down. A deadline was forecast for all encoders and a prefill node.
        """
        has_deadline = reservation.due_s is not None
        may_be_local = reservation.tenant.priority is not Priority.BACKGROUND and not has_deadline
        tokens = len(prompt.token_ids) + len(output)
        keys = _keys(prompt, output)[: reusable_blocks(tokens)]
        query = _Query(tokens, keys, _affinity(prompt), secrets.randbits(64))
        prefill, lacking = self._prefill(group, query, bool(prompt.pieces), has_decode)
        decode, local = None, None
        if has_decode:
            decode, own = self._decode(group, query, prefill)
            is_short_text = decode is not prefill and own <= min(self.max_local_tokens, tokens - prompt.media_end)
            if may_be_local and is_short_text and _step_s(decode, own) <= self._targets.gap_s:
                local = own if _is_cheaper(decode, own, prefill, lacking) else None
        return Route(
            prefill, lacking, decode, self._encoders(group, prompt, prefill, may_queue=not has_deadline), local
        )

    def uncached(self, group: NodeGroup, prompt: Prompt) -> tuple[int, int]:
        """The rows and tokens that are new, as far as this router can tell."""
        holders = self._known[Stage.ENCODE].holders((piece.key for _, piece in prompt.pieces), group.members)
        cached = self._known[Stage.PREFILL].cached_tokens(prompt.prefix_keys, group.nodes(Stage.PREFILL))
        rows = sum(piece.rows for _, piece in prompt.pieces if piece.key not in holders)
        return rows, max(1, len(prompt.token_ids) - max(cached.values(), default=0))

    def note_piece(self, key: Hashable, node: Node) -> None:
        self._known[Stage.ENCODE].note(key, node.status.id)

    def note_kv(self, prompt: Prompt, output: list[int], node: Node) -> None:
        keys = _keys(prompt, output)
        for stage in filter(node.status.role.can_do, Stage):
            self._known[stage].note_prefixes(keys, node.status.id)

    def _prefill(self, group: NodeGroup, query: _Query, has_media: bool, has_decode: bool) -> tuple[Node, int]:
        """The node, and the tokens that it probably lacks."""
        pool, decode_nodes = group.pools[Stage.PREFILL], group.nodes(Stage.DECODE)

        def is_connected(id_: str) -> bool:
            node = pool.nodes[id_]
            needs_decode_node = has_decode and node.status.role is not Role.WORKER
            lacks_encoder = has_media and not node.reachable(group.nodes(Stage.ENCODE))
            return not lacks_encoder and not (needs_decode_node and not node.reachable(decode_nodes))

        def queued_tokens(id_: str) -> int:
            node = pool.nodes[id_]
            return node.queued_tokens + (_STREAM_TOKENS * node.load if id_ in decode_nodes else 0)

        cached = self._known[Stage.PREFILL].cached_tokens(query.prefix_keys, pool.nodes)
        candidates = pool.ring.candidates(query.affinity, cached, query.draw)
        id_ = place_prompt(query.tokens, cached, list(filter(is_connected, candidates)) or candidates, queued_tokens)
        return pool.nodes[id_], query.tokens - cached.get(id_, 0)

    def _decode(self, group: NodeGroup, query: _Query, prefill: Node) -> tuple[Node, int]:
        """As `_prefill`. A worker keeps the sequence, unless a node that it may hand KV to has clearly fewer."""
        everyone = group.downstream_of(prefill)
        pool = everyone.within_reach_of(prefill)
        if not pool.nodes and prefill.status.role is Role.WORKER:
            return prefill, 0
        pool = pool if pool.nodes else everyone
        cached = self._known[Stage.DECODE].cached_tokens(query.prefix_keys, pool.nodes)
        nodes = {id_: pool.nodes[id_] for id_ in pool.ring.candidates(query.affinity, cached, query.draw)}
        if prefill.status.id in group.nodes(Stage.DECODE):
            nodes[prefill.status.id], cached[prefill.status.id] = prefill, query.tokens
        id_ = place_sequence(query.tokens, cached, list(nodes), lambda id_: nodes[id_].load)
        return nodes[id_], query.tokens - cached.get(id_, 0)

    def _encoders(self, group: NodeGroup, prompt: Prompt, prefill: Node, may_queue: bool) -> list[Node]:
        if not prompt.pieces:
            return []
        keys, pool = [piece.key for _, piece in prompt.pieces], group.pools[Stage.ENCODE].within_reach_of(prefill)
        pool = pool if pool.nodes else group.pools[Stage.ENCODE]
        standing_by = prefill.reachable(group.standby_encoders)  # what they have cached costs their devices no step
        nodes = pool.nodes | standing_by if standing_by else pool.nodes
        holders = self._known[Stage.ENCODE].holders(keys, nodes)
        placed = dict(zip(keys, place_pieces(keys, holders, pool.ring, lambda id_: nodes[id_].load), strict=True))
        if may_queue and (new := {key: id_ for key, id_ in placed.items() if key not in holders}):
            rows = max(piece.rows for _, piece in prompt.pieces)
            placed |= away_from_streams(new, rows, pool.nodes, group.beside_encoders, self._targets)
        return [nodes[placed[key]] for key in keys]


def _step_s(decode: Node, prompt_tokens: int) -> float:
    """What its streams would wait for a token while it computes a prompt."""
    stats, streams = decode.status.stats, decode.load
    chunk = min(prompt_tokens, prefill_budget_tokens(stats.prompt_profile))
    return stats.cost.seconds(streams) + chunk * stats.prompt_cost.unit_s if streams else 0


def _is_cheaper(decode: Node, own_tokens: int, prefill: Node, remote_tokens: int) -> bool:
    """Whether all requests together wait less if the decode node computes the prompt, by the nodes' measured times."""
    here, there = decode.status.stats.prompt_profile, prefill.status.stats.prompt_profile
    handoff_s, streams, queued = prefill.status.stats.handoff_s, decode.load, decode.queued_tokens
    if decode.device_id == prefill.device_id:  # then its streams share the device with this prompt either way
        if queued > _BURST_TOKENS and seconds(here, queued) > _MUCH_SLOWER * seconds(there, queued) > 0:
            return False  # on a GPU, prefill's large steps get through a burst sooner
        extra_s = seconds(here, own_tokens) - seconds(here, remote_tokens)
        return own_tokens <= remote_tokens or extra_s < handoff_s
    # On separate devices, the prompt's own wait here counts, and so does the stall that it gives each stream.
    stall_s = seconds(here, streams + own_tokens) - seconds(here, streams)
    here_s = seconds(here, streams + queued + own_tokens) + streams * stall_s
    return here_s < seconds(there, prefill.queued_tokens + remote_tokens) + handoff_s


def _keys(prompt: Prompt, output: list[int]) -> list[int]:
    if not output:
        return prompt.prefix_keys
    return prefix_keys(prompt.kv_scope, prompt.token_ids + output, prompt.piece_keys, prompt.prefix_keys)


def _affinity(prompt: Prompt) -> bytes:
    """What a follow-up question has in common with the turns before it."""
    if prompt.pieces:
        return prompt.pieces[0][1].key
    return blake3(msgspec.msgpack.encode(prompt.token_ids[:_AFFINITY_TOKENS])).digest()
