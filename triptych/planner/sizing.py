"""The answer of `triptych plan`: for each kind of layout, the devices that a traffic needs."""

from dataclasses import dataclass
from functools import cache

from router.balance.capacity import CapacityModel
from router.balance.layout import describe, identical_devices
from router.balance.search import Kind, Option, best_of_kind, fewest_devices, kinds_for

_CURVE_POINTS = 24


@dataclass(frozen=True)
class Fit:
    devices: int
    layout: str
    rate: float
    """The requests in a second that it sustains."""


@dataclass(frozen=True)
class Candidate:
    kind: str
    needed: Fit | None
    """None if no number of devices meets the targets."""
    given: Fit
    """On the same number of devices as the other kinds."""
    curve: list[Fit]


def candidates(model: CapacityModel, has_tower: bool, devices: int | None, present: int) -> list[Candidate]:
    """They are compared on `devices`, or else on the fewest that any needs, or else on those that are `present`."""

    @cache
    def best(kind: Kind, count: int) -> Option:
        return best_of_kind(model, identical_devices(count, has_tower), kind)

    def fit(kind: Kind, count: int) -> Fit:
        return Fit(count, describe(best(kind, count).layout), model.rate * best(kind, count).headroom)

    def fewest(kind: Kind) -> int | None:
        return fewest_devices(lambda count: best(kind, count).headroom)

    has_media = any(each.has_media for each in model.traffic)
    needed = {kind: fewest(kind) for kind in kinds_for(model) if has_media or kind in (Kind.COLOCATED, Kind.EP_D)}
    least = min(filter(None, needed.values()), default=present)
    most = max(8, 2 * least, devices or 0)
    counts = sorted({max(1, round(most * point / _CURVE_POINTS)) for point in range(_CURVE_POINTS + 1)})
    return [
        Candidate(
            "P+D" if kind is Kind.EP_D and not has_media else kind.value,
            fit(kind, count) if count else None,
            fit(kind, devices or least),
            [fit(kind, each) for each in counts],
        )
        for kind, count in needed.items()
    ]
