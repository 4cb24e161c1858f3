"""Reads a group's devices, step costs and queues from its nodes' statuses."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from statistics import median

from common.rpc.protocol import Role, Stage
from common.scheduling.duty import Duty
from common.scheduling.step_cost import StepCost
from common.scheduling.traffic import Targets, Traffic
from router.balance.capacity import Costs
from router.balance.layout import ENCODE, Device, Job
from router.cluster.groups import NodeGroup
from router.cluster.node import Node

_CLEARED_WITHIN_S = 30
_USUAL_QUEUE_S = 1  # for each node. Random arrivals make so much, and the model knows of it.
_MOST_BACKLOG = 0.3


@dataclass(frozen=True)
class Measurements:
    """What `triptych plan` needs of a served model."""

    model: str
    revision: str
    device: str
    devices: int
    has_tower: bool
    costs: Costs
    max_tokens: int
    traffic: Traffic
    traffic_s: float
    """From its first to its last request."""
    targets: Targets


@dataclass(frozen=True)
class Site:
    """A device with its nodes."""

    device: Device
    encoders: list[Node]
    language: Node | None


def sites_of(group: NodeGroup) -> list[Site]:
    """Language nodes that share a device each count as a part of one. Dividing it would gain nothing."""
    by_device: dict[object, list[Node]] = {}
    for _, node in sorted(group.members.items()):
        by_device.setdefault(node.cores_id, []).append(node)
    sites, usual_row_s = [], _row_s(group)
    for nodes in by_device.values():
        encoders = [node for node in nodes if node.status.role is Role.ENCODE]
        language = [node for node in nodes if node.status.role is not Role.ENCODE]
        encodes = any(node.status.duty is not Duty.STANDBY for node in encoders)
        if not language:
            own_row_s = encoders[0].status.stats.cost.unit_s
            speed = usual_row_s / own_row_s if own_row_s and usual_row_s else 1
            device = Device(encoders[0].status.id, ENCODE._replace(encodes=encodes), is_free=False, weight=speed)
            sites.append(Site(device, encoders, None))
        for node in language:
            status = node.status
            is_automatic = status.role is Role.WORKER and not status.assignment.is_pinned
            is_free = is_automatic and len(language) == 1
            job = Job(encodes, Duty.BOTH if is_automatic and not is_free else status.duty or Duty(status.role))
            sites.append(Site(Device(status.id, job, bool(encoders), is_free, 1 / len(language)), encoders, node))
    return sites


def costs_of(group: NodeGroup) -> Costs:
    """Each is the median over the nodes that serve its stage now, because only they keep measuring it."""
    prefilling, decoding = group.nodes(Stage.PREFILL).values(), group.nodes(Stage.DECODE).values()
    return Costs(
        row_s=_row_s(group),
        prompt=_median_cost(node.status.stats.prompt_cost for node in prefilling),
        stream=_median_cost(node.status.stats.cost for node in decoding),
        handoff_s=median(node.status.stats.handoff_s for node in prefilling),
        max_batch=min(node.status.stats.max_batch for node in decoding),
        kv_tokens=group.decode_kv_tokens,
        is_cpu=any(node.status.device == "cpu" for node in decoding),
        hands_over_kv=group.hands_over_kv,
    )


def backlog_of(group: NodeGroup, costs: Costs, traffic: Traffic) -> tuple[float, float]:
    """What it would add to the traffic's work to clear the queues of encode and of prefill soon."""

    def share(stage: Stage, queued: int, unit_s: float, rate: float) -> float:
        excess_s = queued * unit_s - _USUAL_QUEUE_S * len(group.nodes(stage))
        return min(_MOST_BACKLOG, excess_s / (_CLEARED_WITHIN_S * rate * unit_s)) if excess_s > 0 and rate else 0

    stats = [(node.status.role, node.status.stats) for node in group.members.values()]
    rows = sum(sum(each.backlog) for role, each in stats if role is Role.ENCODE)
    tokens = sum(sum(each.prompt_backlog) for _, each in stats)
    return (
        share(Stage.ENCODE, rows, costs.row_s, sum(each.rate * each.rows for each in traffic)),
        share(Stage.PREFILL, tokens, costs.prompt.unit_s, sum(each.rate * each.new_tokens for each in traffic)),
    )


def _row_s(group: NodeGroup) -> float:
    """On a device that could also run the language model, if there is one. 0 until something has been encoded."""
    beside = {node.cores_id for node in group.language_nodes}
    measured = [
        node for node in group.members.values() if node.status.role is Role.ENCODE and node.status.stats.cost.unit_s
    ]
    ranks = {node: (node.cores_id in beside, node.status.duty is not Duty.STANDBY) for node in measured}
    best = max(ranks.values(), default=None)
    return median([node.status.stats.cost.unit_s for node in measured if ranks[node] == best] or [0])


def _median_cost(costs: Iterable[StepCost]) -> StepCost:
    fixed_s, unit_s, largest, context, context_s = zip(*map(astuple, costs), strict=True)
    return StepCost(median(fixed_s), median(unit_s), max(largest), median(context), median(context_s))
