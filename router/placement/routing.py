"""The way that an attempt takes through the fleet."""

import secrets
from collections.abc import Hashable
from dataclasses import dataclass

import msgspec
from blake3 import blake3

from common.rpc.protocol import Role
from common.scheduling.prefix import reusable_blocks
from common.scheduling.step_profile import seconds
from router.cluster.groups import NodeGroup
from router.cluster.node import Node
from router.placement.cache_index import CacheIndex, prefix_keys
from router.placement.policy import Ring, place_pieces, place_prompt, place_sequence
from router.request import Prompt

_AFFINITY_TOKENS = 64
_BURST_TOKENS, _MUCH_SLOWER = 512, 2


@dataclass(frozen=True, slots=True)
class Route:
    prefill: Node
    prefill_tokens: int
    """What it probably lacks."""
    decode: Node | None
    encoders: list[Node]
    """One for each piece."""
    local_tokens: int | None
    """What the decode node probably lacks, if it should prefill that itself."""


class Routing:
    def __init__(self, max_local_tokens: int) -> None:
        self.max_local_tokens = max_local_tokens
        self._known = {role: CacheIndex() for role in Role}

    def route(self, group: NodeGroup, prompt: Prompt, output: list[int], has_decode: bool, may_be_local: bool) -> Route:
        """Pairs whose transfer has lately failed are the last resort."""
        encoders, prefills, decode_nodes = group.nodes[Role.ENCODE], group.nodes[Role.PREFILL], group.nodes[Role.DECODE]
        tokens, affinity, draw = len(prompt.token_ids) + len(output), _affinity(prompt), secrets.randbits(64)
        keys = _keys(prompt, output)[: reusable_blocks(tokens)]
        peers = [nodes for nodes, is_needed in ((encoders, prompt.pieces), (decode_nodes, has_decode)) if is_needed]
        cached = self._known[Role.PREFILL].cached_tokens(keys, prefills)
        candidates = group.rings[Role.PREFILL].candidates(affinity, cached, draw)
        connected = [id_ for id_ in candidates if all(map(prefills[id_].reachable, peers))]
        id_ = place_prompt(tokens, cached, connected or candidates, lambda id_: prefills[id_].queued_tokens)
        prefill, lacking, decode, local = prefills[id_], tokens - cached.get(id_, 0), None, None
        if has_decode:
            nodes, ring = _within_reach(group, Role.DECODE, prefill)
            cached = self._known[Role.DECODE].cached_tokens(keys, nodes)
            id_ = place_sequence(tokens, cached, ring.candidates(affinity, cached, draw), lambda id_: nodes[id_].load)
            decode, own = nodes[id_], tokens - cached.get(id_, 0)
            is_short_text = own <= min(self.max_local_tokens, tokens - prompt.media_end)
            local = own if may_be_local and is_short_text and _is_cheaper(decode, own, prefill, lacking) else None
        return Route(prefill, lacking, decode, self._encoders(group, prompt, prefill), local)

    def uncached(self, group: NodeGroup, prompt: Prompt) -> tuple[int, int]:
        """The rows and tokens that are new, as far as this router can tell."""
        holders = self._known[Role.ENCODE].holders((piece.key for _, piece in prompt.pieces), group.nodes[Role.ENCODE])
        cached = self._known[Role.PREFILL].cached_tokens(prompt.prefix_keys, group.nodes[Role.PREFILL])
        rows = sum(piece.rows for _, piece in prompt.pieces if piece.key not in holders)
        return rows, max(1, len(prompt.token_ids) - max(cached.values(), default=0))

    def note_piece(self, key: Hashable, node: Node) -> None:
        self._known[Role.ENCODE].note(key, node.status.id)

    def note_kv(self, prompt: Prompt, output: list[int], node: Node) -> None:
        self._known[node.status.role].note_prefixes(_keys(prompt, output), node.status.id)

    def _encoders(self, group: NodeGroup, prompt: Prompt, prefill: Node) -> list[Node]:
        if not prompt.pieces:
            return []
        keys, (nodes, ring) = [piece.key for _, piece in prompt.pieces], _within_reach(group, Role.ENCODE, prefill)
        holders = self._known[Role.ENCODE].holders(keys, nodes)
        return [nodes[id_] for id_ in place_pieces(keys, holders, ring, lambda id_: nodes[id_].load)]


def _is_cheaper(decode: Node, own_tokens: int, prefill: Node, remote_tokens: int) -> bool:
    """Whether all requests together wait less if the decode node computes the prompt, by the nodes' measured times."""
    profile, stats, streams = decode.status.stats.prompt_profile, prefill.status.stats, decode.load
    if (
        decode.device_id == prefill.device_id
    ):  # its streams and queued prompts share the device with this one either way
        queued = decode.queued_tokens
        if queued > _BURST_TOKENS and seconds(profile, queued) > _MUCH_SLOWER * seconds(stats.profile, queued) > 0:
            return False  # on a GPU, prefill's large steps get through a burst sooner
        extra_s = seconds(profile, own_tokens) - seconds(profile, remote_tokens)
        return own_tokens <= remote_tokens or extra_s < stats.handoff_s
    stall_s = seconds(profile, streams + own_tokens) - seconds(profile, streams)
    here_s = seconds(profile, streams + decode.queued_tokens + own_tokens) + streams * stall_s
    return here_s < seconds(stats.profile, prefill.queued_tokens + remote_tokens) + stats.handoff_s


def _within_reach(group: NodeGroup, role: Role, prefill: Node) -> tuple[dict[str, Node], Ring]:
    nodes = prefill.reachable(group.nodes[role]) or group.nodes[role]
    return nodes, group.rings[role] if len(nodes) == len(group.nodes[role]) else Ring(nodes)


def _keys(prompt: Prompt, output: list[int]) -> list[int]:
    if not output:
        return prompt.prefix_keys
    return prefix_keys(prompt.model, prompt.token_ids + output, prompt.piece_keys, prompt.prefix_keys)


def _affinity(prompt: Prompt) -> bytes:
    """What a follow-up question has in common with the turns before it."""
    if prompt.pieces:
        return prompt.pieces[0][1].key
    return blake3(msgspec.msgpack.encode(prompt.token_ids[:_AFFINITY_TOKENS])).digest()
