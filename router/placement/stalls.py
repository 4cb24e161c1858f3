"""Keeps media away from the devices whose streams an encoder would push beyond the gap."""

from collections.abc import Mapping

from common.rpc.protocol import Role
from common.scheduling.duty import Duty
from common.scheduling.step_profile import prefill_budget_tokens
from common.scheduling.traffic import Targets
from router.cluster.node import Node
from router.placement.policy import spare_streams

_SHARED_SLOWDOWN = 2  # of two busy nodes on one device
_QUEUE_SHARE = 0.25  # of the target for the first token: so long may pieces queue to spare streams
_UNMEASURED_QUEUE_PIECES = 8


def away_from_streams(
    placed: dict[bytes, str],
    rows: int,
    encoders: Mapping[str, Node],
    beside: Mapping[str, list[Node]],
    targets: Targets,
) -> dict[bytes, str]:
    """For pieces of up to so many `rows`. Devices fill in the order in which a new layout would have them encode."""

    def stalls(id_: str) -> bool:
        return any(_would_stall(node, targets.gap_s) for node in beside[id_])

    if not any(map(stalls, placed.values())) or len({node.cores_id for node in encoders.values()}) == 1:
        return placed
    order = sorted(encoders, key=lambda id_: ([node.status.id for node in beside[id_]], id_))
    room = {id_: _room(encoders[id_], rows, _QUEUE_SHARE * targets.media_ttft_s) for id_ in order}
    return spare_streams(placed, room, set(filter(stalls, order)))


def _would_stall(node: Node, gap_s: float) -> bool:
    """Whether it has streams within the gap, which a busy encoder on its device would push beyond it."""
    stats = node.status.stats
    if not stats.streams:
        return False
    step_s = stats.cost.seconds(stats.streams)
    takes_prompts = node.status.role is Role.WORKER and node.status.duty is not Duty.DECODE
    chunk_s = prefill_budget_tokens(stats.prompt_profile) * stats.prompt_cost.unit_s if takes_prompts else 0
    return step_s <= gap_s < _SHARED_SLOWDOWN * (step_s + chunk_s)


def _room(encoder: Node, rows: int, within_s: float) -> int:
    """For how many more pieces. Its status knows the sizes of those that it has, but not of the latest."""
    stats = encoder.status.stats
    piece_s = _SHARED_SLOWDOWN * rows * stats.cost.unit_s
    most = max(1, int(within_s / piece_s)) if piece_s else _UNMEASURED_QUEUE_PIECES
    return most - max(encoder.load, sum(stats.backlog) // max(1, rows))
