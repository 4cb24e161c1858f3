"""The one rule by which nodes share a device: the busy ones split its cores, and the most urgent go first."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from common.scheduling.tenant import Priority

_PAUSE_RATIO = 4
_LONGEST_PACE_S = 0.15  # from one token to the next


class Demand(msgspec.Struct, frozen=True, array_like=True):
    """Of a node that has something to compute. A GPU counts as one core, and a node on it as one thread."""

    priority: Priority
    """Of its most urgent work."""
    is_streaming: bool
    """Whether somebody is reading its tokens. Such a node counts among the most urgent."""
    threads: Annotated[int, msgspec.Meta(ge=1)]


def allot(own: Demand, others: Sequence[Demand], cores: int) -> int:
    """The threads that a node may use. 0 if more urgent nodes need every core."""
    top = max(demand.priority for demand in (own, *others))

    def goes_first(demand: Demand) -> bool:
        return demand.is_streaming or demand.priority is top

    rivals = [demand for demand in others if goes_first(demand) == goes_first(own)]
    if not goes_first(own):
        cores -= sum(demand.threads for demand in others if goes_first(demand))
    if cores <= 0:
        return 0
    even_share, unwanted = cores // (1 + len(rivals)), cores - sum(demand.threads for demand in rivals)
    return min(own.threads, max(1, even_share, unwanted))


def ceded_share(own: Demand, others: Sequence[Demand], cores: int) -> float:
    """About how much of a step's time goes to the others."""
    rivals = [demand for demand in others if demand.is_streaming or demand.priority >= own.priority]
    return max(0, 1 - cores / (own.threads + sum(demand.threads for demand in rivals))) if rivals else 0


def stream_pause_s(priority: Priority, others: Sequence[Demand], step_s: float) -> float:
    """How long a node that only streams leaves its cores to prompts and media after a step.

    Somebody waits for all of those, while a reader needs only a few tokens a second. And fewer steps serve more
    streams each, so less work is done in all.
    """
    if not any(not demand.is_streaming and demand.priority >= priority for demand in others):
        return 0
    return max(0, min(_PAUSE_RATIO * step_s, _LONGEST_PACE_S - step_s))


def longest_paused_step_s(gap_s: float) -> float:
    """The longest step that, with its pause, stays within that gap."""
    return gap_s if gap_s >= _LONGEST_PACE_S else gap_s / (1 + _PAUSE_RATIO)
