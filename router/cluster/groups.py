"""Which nodes can serve a model together."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from common.rpc.protocol import HostedModel, Role, Stage
from common.scheduling.duty import Duty
from common.scheduling.step_profile import concurrent_choices
from router.cluster.node import Node
from router.placement.policy import Ring

Serving = list[tuple[Node, HostedModel]]

# KV moves only down this list. Two workers that handed off to each other could each fill their pool with KV that
# the other has no room for. `common/scheduling/crossed_handoffs.py` covers a change of duties.
_HANDOFF_ORDER: list[tuple[Role, Duty | None]] = [
    (Role.PREFILL, None),
    (Role.WORKER, Duty.PREFILL),
    (Role.WORKER, Duty.BOTH),
    (Role.WORKER, Duty.STANDBY),
    (Role.WORKER, Duty.DECODE),
    (Role.DECODE, None),
]


@dataclass(frozen=True)
class Pool:
    """Nodes to choose from, by id."""

    nodes: dict[str, Node]

    @cached_property
    def ring(self) -> Ring:
        return Ring(self.nodes)

    def within_reach_of(self, node: Node) -> "Pool":
        """Without those with which a transfer has lately failed. It may be empty."""
        reachable = node.reachable(self.nodes)
        return self if len(reachable) == len(self.nodes) else Pool(reachable)


@dataclass(frozen=True)
class NodeGroup:
    """Ready nodes that have the same weights in the same dtype, and the same engine and KV format."""

    members: dict[str, Node]
    pools: dict[Stage, Pool]
    """A worker may be in two, and a node that stands by in none."""
    max_tokens: int
    variant: str
    hands_over_kv: bool
    beside_encoders: dict[str, list[Node]]
    """For each encoder, the language nodes on its device."""

    @classmethod
    def of(cls, nodes: list[Node], max_tokens: int, variant: str, hands_over_kv: bool = True) -> "NodeGroup":
        """A stage goes to the nodes whose duty it is. While there are none, to all that are able."""

        def pool(stage: Stage) -> Pool:
            able = [node for node in nodes if node.status.role.can_do(stage)]
            on_duty = [node for node in able if _is_on_duty(node, stage, hands_over_kv)]
            return Pool({node.status.id: node for node in on_duty or able})

        members = {node.status.id: node for node in nodes}
        return cls(
            members, {stage: pool(stage) for stage in Stage}, max_tokens, variant, hands_over_kv, _beside(members)
        )

    def nodes(self, stage: Stage) -> dict[str, Node]:
        return self.pools[stage].nodes

    @property
    def language_nodes(self) -> set[Node]:
        return {node for node in self.members.values() if node.status.role is not Role.ENCODE}

    def ids_of(self, role: Role) -> set[str]:
        return {id_ for id_, node in self.members.items() if node.status.role is role}

    def downstream_of(self, node: Node) -> Pool:
        """The nodes that it may hand KV to."""
        return self._downstream[_HANDOFF_ORDER.index((node.status.role, node.status.duty))]

    @cached_property
    def devices(self) -> int:
        return len({node.cores_id for node in self.members.values()})

    @cached_property
    def standby_encoders(self) -> dict[str, Node]:
        standing_by = {id_: node for id_, node in self.members.items() if node.status.duty is Duty.STANDBY}
        return {id_: node for id_, node in standing_by.items() if node.status.role is Role.ENCODE}

    @cached_property
    def decode_kv_tokens(self) -> int:
        return min(node.status.stats.kv_tokens for node in self.nodes(Stage.DECODE).values())

    def concurrent_choices(self, wanted: int) -> int:
        """How many of a request's choices may run at once, by the decode nodes' measured steps."""
        total = 0
        for node in self.nodes(Stage.DECODE).values():
            total += concurrent_choices(node.status.stats.profile, wanted)
            if total >= wanted:
                return wanted
        return total

    def least_suspect(self, suspicions: Counter[str]) -> "NodeGroup":
        """For each stage, the nodes that took part in the fewest of a request's faults. Duties come second."""

        def best(stage: Stage) -> Pool:
            able = {id_: node for id_, node in self.members.items() if node.status.role.can_do(stage)}
            ranks = {id_: (suspicions[id_], id_ not in self.nodes(stage)) for id_ in able}
            least = min(ranks.values(), default=None)
            return Pool({id_: node for id_, node in able.items() if ranks[id_] == least})

        if not suspicions:
            return self
        pools = {stage: best(stage) for stage in Stage}
        members = {id_: node for pool in pools.values() for id_, node in pool.nodes.items()}
        return replace(self, members=members, pools=pools)

    @cached_property
    def _downstream(self) -> list[Pool]:
        nodes = self.nodes(Stage.DECODE).items() if self.hands_over_kv else ()
        later_kinds = (_HANDOFF_ORDER[place + 1 :] for place in range(len(_HANDOFF_ORDER)))
        return [Pool({id_: n for id_, n in nodes if (n.status.role, n.status.duty) in kinds}) for kinds in later_kinds]


def _beside(members: dict[str, Node]) -> dict[str, list[Node]]:
    by_device = defaultdict[object, list[Node]](list)
    for _, node in sorted(members.items()):
        if node.status.role is not Role.ENCODE:
            by_device[node.cores_id].append(node)
    return {id_: by_device[node.cores_id] for id_, node in members.items() if node.status.role is Role.ENCODE}


def _is_on_duty(node: Node, stage: Stage, hands_over_kv: bool) -> bool:
    """Without hand-offs, a worker that does not stand by does both stages."""
    duty = node.status.duty
    return duty in (None, Duty.BOTH, stage.value) or not (hands_over_kv or duty is Duty.STANDBY)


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
    return [_group(members) for members in sorted(groups.values(), key=len, reverse=True)]


def _group(members: Serving) -> NodeGroup:
    max_tokens = min(hosted.max_tokens for _, hosted in members if hosted.max_tokens)
    hands_over_kv = all(hosted.hands_over_kv for _, hosted in members)
    return NodeGroup.of([node for node, _ in members], max_tokens, members[0][1].variant, hands_over_kv)


def mismatches(serving: Serving, in_use: list[NodeGroup]) -> list[str]:
    """What the operator loses because these nodes differ or are pinned, while the groups `in_use` get the work."""
    working = {node for group in in_use for node in group.members.values()}
    limits = {node: hosted.max_tokens for node, hosted in serving if node in working and hosted.max_tokens}
    if not limits:
        return []
    usual = next(_kind(node, hosted) for node, hosted in serving if node in limits)
    left_out = [(node, hosted) for node, hosted in serving if node not in working]
    found = [f"{node} gets no work: it has {_kind(node, hosted)}, and others {usual}" for node, hosted in left_out]
    smallest = min(limits, key=limits.__getitem__)
    if limits[smallest] < max(limits.values()):
        found.append(f"{smallest} limits every request to {limits[smallest]} tokens, although others hold more")
    for stage in (Stage.PREFILL, Stage.DECODE):
        pinned = [node for node in in_use[0].nodes(stage).values() if node.status.assignment.is_pinned]
        if not all(_is_on_duty(node, stage, in_use[0].hands_over_kv) for node in pinned):
            found.append(f"no node has the duty to {stage.value}, so workers that are pinned to another do that too")
    return found


def describe_kinds(serving: Serving) -> str:
    return "; ".join(f"{node} has {_kind(node, hosted)}" for node, hosted in serving)


def _kind(node: Node, hosted: HostedModel) -> str:
    return " ".join(
        filter(None, (hosted.variant, node.status.engine, hosted.kv_format, "lora" * hosted.takes_adapters))
    )
