"""Which nodes can serve a model together."""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from common.rpc.protocol import HostedModel, Role
from router.cluster.node import Node
from router.placement.policy import Ring

log = logging.getLogger(__name__)

Serving = list[tuple[Node, HostedModel]]


@dataclass(frozen=True)
class NodeGroup:
    """Ready nodes, by role and id, that have the same weights in the same dtype, and the same engine and KV format."""

    nodes: dict[Role, dict[str, Node]]
    max_tokens: int

    @cached_property
    def rings(self) -> dict[Role, Ring]:
        return {role: Ring(nodes) for role, nodes in self.nodes.items()}

    @cached_property
    def decode_kv_tokens(self) -> int:
        return min(node.status.stats.kv_tokens for node in self.nodes[Role.DECODE].values())

    def least_suspect(self, suspicions: Counter[str]) -> "NodeGroup":
        """Of each role, the nodes that took part in the fewest of a request's failed transfers."""

        def best(nodes: dict[str, Node]) -> dict[str, Node]:
            fewest = min((suspicions[id_] for id_ in nodes), default=0)
            return {id_: node for id_, node in nodes.items() if suspicions[id_] == fewest}

        return (
            NodeGroup({role: best(nodes) for role, nodes in self.nodes.items()}, self.max_tokens)
            if suspicions
            else self
        )


def form_groups(serving: Serving) -> list[NodeGroup]:
    """The largest first."""
    encoders = [(node, hosted) for node, hosted in serving if node.status.role is Role.ENCODE]
    groups: dict[str, Serving] = {}
    for node, hosted in serving:
        if node.status.role is not Role.ENCODE:
            groups.setdefault(_kind(node, hosted), []).append((node, hosted))
    for members in groups.values():
        variant = members[0][1].variant
        members += [(node, hosted) for node, hosted in encoders if hosted.variant == variant]
    if len(groups) > 1 or len({hosted.variant for _, hosted in serving}) > 1:
        log.warning("only the largest set of alike nodes gets work: %s", describe_kinds(serving))
    return [
        NodeGroup(
            {role: {n.status.id: n for n, _ in members if n.status.role is role} for role in Role},
            min(hosted.max_tokens for _, hosted in members if hosted.max_tokens),
        )
        for members in sorted(groups.values(), key=len, reverse=True)
    ]


def describe_kinds(serving: Serving) -> str:
    return "; ".join(f"{node} has {_kind(node, hosted)}" for node, hosted in serving)


def _kind(node: Node, hosted: HostedModel) -> str:
    return " ".join(filter(None, (hosted.variant, node.status.engine, hosted.kv_format)))
