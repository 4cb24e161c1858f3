"""Finds the layout that sustains most of a traffic, and the fewest devices that sustain all of it."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from itertools import permutations
from typing import NamedTuple

from router.balance.capacity import CapacityModel
from router.balance.layout import Device, Job, Layout, Sharing, Split, assign, layout_of

MOST_DEVICES = 4096
WORTH_SEPARATING = 1.05
SPARE = 1.25
"""The devices that autoscaling asks for sustain so many times the present traffic."""
_BETTER = 1.01


class Kind(StrEnum):
    """Those that separate less come first."""

    COLOCATED = "colocated"
    E_PD = "E+PD"
    EP_D = "EP+D"
    E_P_D = "E+P+D"


class Option(NamedTuple):
    kind: Kind
    jobs: list[Job]
    layout: Layout
    headroom: float


_POOLS: dict[Kind, tuple[tuple[str, ...], Sharing]] = {
    Kind.COLOCATED: (("both",), Sharing.ALL),
    Kind.E_PD: (("standby", "both"), Sharing.NONE),
    Kind.EP_D: (("prefill", "decode"), Sharing.PREFILL),
    Kind.E_P_D: (("standby", "prefill", "decode"), Sharing.NONE),
}


def split_of(kind: Kind, counts: Sequence[int]) -> Split:
    pools, sharing = _POOLS[kind]
    return Split(0, 0, 0, 0, sharing)._replace(**dict(zip(pools, counts, strict=True)))  # type: ignore[arg-type]


def is_regular(devices: Sequence[Device]) -> bool:
    """Whether their jobs are a layout of one kind. They are not after a device has joined, or a duty was pinned."""
    duties, jobs = [each.job.duty for each in devices if each.is_free], [each.job for each in devices]
    for kind, (pools, _) in _POOLS.items():
        counts = [sum(duty == pool for duty in duties) for pool in pools]
        if sum(counts) == len(duties) and assign(devices, split_of(kind, counts)) == jobs:
            return True
    return False


def kinds_for(model: CapacityModel) -> list[Kind]:
    return list(Kind) if model.costs.hands_over_kv else [Kind.COLOCATED, Kind.E_PD]


def best_option(model: CapacityModel, devices: Sequence[Device]) -> Option:
    """Stages stay together unless separating them pays."""
    best, *others = (best_of_kind(model, devices, kind) for kind in kinds_for(model))
    for option in others:
        if option.headroom > WORTH_SEPARATING * best.headroom:
            best = option
    return best


def best_of_kind(model: CapacityModel, devices: Sequence[Device], kind: Kind) -> Option:
    """Begins with pools in proportion to their work, and moves devices between them for as long as that helps."""
    free, standby_limit = (
        sum(each.is_free for each in devices),
        sum(each.is_free and each.has_encoder for each in devices),
    )

    def arranged(counts: list[int]) -> tuple[list[Job], Layout]:
        jobs = assign(devices, split_of(kind, counts))
        return jobs, layout_of(devices, jobs)

    counts = _in_proportion(model, kind, free, standby_limit)
    jobs, layout = arranged(counts)
    headroom, stride = model.headroom(layout), 1 + free // 8
    while stride:
        for source, target in permutations(range(len(counts)), 2):
            moved = [count + stride * ((pool == target) - (pool == source)) for pool, count in enumerate(counts)]
            if moved[source] < 0 or split_of(kind, moved).standby > standby_limit:
                continue
            moved_jobs, moved_layout = arranged(moved)
            if (not headroom or model.sustains(moved_layout, _BETTER * headroom)) and (
                (moved_headroom := model.headroom(moved_layout)) > headroom
            ):
                counts, jobs, layout, headroom = moved, moved_jobs, moved_layout, moved_headroom
                break
        else:
            stride //= 2
    return Option(kind, jobs, layout, headroom)


def fewest_devices(headroom_of: Callable[[int], float], wanted: float = 1) -> int | None:
    """None if not even `MOST_DEVICES` would do."""
    too_few, enough = 0, 1
    while headroom_of(enough) < wanted:
        if enough >= MOST_DEVICES:
            return None
        too_few, enough = enough, 2 * enough
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if headroom_of(middle) >= wanted else (middle, enough)
    return enough


def _in_proportion(model: CapacityModel, kind: Kind, free: int, standby_limit: int) -> list[int]:
    """Each pool gets a device, if there are enough."""
    encode_s, prefill_s, decode_s = model.stage_seconds
    work = {"standby": encode_s, "both": prefill_s + decode_s, "decode": decode_s}
    work["prefill"] = prefill_s + (encode_s if kind is Kind.EP_D else 0)
    counts = dict.fromkeys(_POOLS[kind][0], 0)
    for _ in range(free):
        open_pools = (pool for pool, count in counts.items() if pool != "standby" or count < standby_limit)
        counts[max(open_pools, key=lambda pool: (not counts[pool], work[pool] / (counts[pool] + 0.5)))] += 1
    return list(counts.values())
