"""When a fleet changes its layout, and to which. It is pure: every router would decide alike."""

from collections.abc import Sequence
from typing import NamedTuple

from common.scheduling.traffic import total_rate
from router.balance.capacity import CapacityModel
from router.balance.layout import Device, Job, describe, layout_of, together
from router.balance.search import Kind, Option, best_of_kind, best_option, is_regular

REMEMBERED_S = 60
"""Each change in this time doubles the wait for the next."""

_ENOUGH, _AMPLE = 1.4, 2
"""Headrooms. With the first, a layout is left alone. If colocating has the second, the stages come together again."""
_CALM_S = 30
_GAIN_UNDER_STRAIN, _GAIN = 1.05, 1.2
"""What a change must bring: with no headroom, and with nearly enough."""


class Change(NamedTuple):
    jobs: list[Job]
    reason: str


def decide(model: CapacityModel | None, devices: Sequence[Device], changes_ago_s: Sequence[float]) -> Change | None:
    """`model` is None without traffic. `changes_ago_s` are the ages of the changes within `REMEMBERED_S`."""
    calm_s, jobs = min(changes_ago_s, default=REMEMBERED_S), [each.job for each in devices]
    if calm_s < 2 ** (len(changes_ago_s) - 1):
        return None
    joined, is_tidy = together(devices), is_regular(devices)
    may_join = jobs != joined and (calm_s >= _CALM_S or not is_tidy)
    if model is None:
        return Change(joined, "There is no traffic.") if may_join else None
    layout = layout_of(devices, jobs)
    if may_join and model.sustains(layout_of(devices, joined), _AMPLE):
        return _change(model, devices, best_of_kind(model, devices, Kind.COLOCATED), "Separating is not needed")
    if is_tidy and model.sustains(layout, _ENOUGH):
        return None
    best, headroom = best_option(model, devices), model.headroom(layout)
    # The model's error between kinds of layout exceeds a small gain, so that is no reason to leave colocation.
    ease = 1 if jobs == joined else max(0, headroom - 1) / (_ENOUGH - 1)
    gain = _GAIN_UNDER_STRAIN + ease * (_GAIN - _GAIN_UNDER_STRAIN)
    if best.jobs == jobs or (is_tidy and best.headroom <= gain * headroom):
        return None
    return _change(model, devices, best, "The traffic needed another layout" if is_tidy else "The devices changed")


def _change(model: CapacityModel, devices: Sequence[Device], option: Option, cause: str) -> Change:
    rate, before = model.rate, layout_of(devices, [each.job for each in devices])
    media_share = total_rate(each for each in model.traffic if each.has_media) / rate
    reason = (
        f"{cause}: {rate:.3g} requests/s arrived, {media_share:.0%} with media. "
        f"{describe(option.layout)} sustains about {rate * option.headroom:.3g}, "
        f"and {describe(before)} about {rate * model.headroom(before):.3g}."
    )
    return Change(option.jobs, reason)
