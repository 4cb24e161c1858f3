"""Devices, the stages that each serves, and the few ways in which a fleet may divide them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from common.scheduling.duty import Duty


class Job(NamedTuple):
    """What a device does."""

    encodes: bool
    duty: Duty

    def __str__(self) -> str:
        return "E" * self.encodes + "P" * self.duty.prefills + "D" * self.duty.decodes


ENCODE = Job(True, Duty.STANDBY)
EVERYTHING = Job(True, Duty.BOTH)

Layout = Mapping[Job, float]
"""How many devices have each job."""


@dataclass(frozen=True)
class Device:
    id: str
    job: Job
    has_encoder: bool = True
    is_free: bool = True
    """Whether the fleet may choose the duty of its language node. It may always have an encoder stand by."""
    weight: float = 1
    """Less than 1 for a slower encoder, or for a part of a device."""


class Sharing(Enum):
    """Which devices encode beside their language node."""

    ALL = auto()
    PREFILL = auto()
    NONE = auto()


class Split(NamedTuple):
    """How many free devices get each duty."""

    standby: int
    prefill: int
    both: int
    decode: int
    sharing: Sharing

    @property
    def counts(self) -> dict[Duty, int]:
        return {Duty.STANDBY: self.standby, Duty.PREFILL: self.prefill, Duty.BOTH: self.both, Duty.DECODE: self.decode}


def assign(devices: Sequence[Device], split: Split) -> list[Job]:
    """As few devices as possible change their duty. The others go by their ids, so they return to warm caches."""
    free = sorted((each for each in devices if each.is_free), key=lambda each: (not each.has_encoder, each.id))
    open_places, duties = split.counts, {each.id: each.job.duty for each in devices}
    moving: list[Device] = []
    for device in reversed(free):  # the first ids turn to encoding first, as in placement
        if open_places[device.job.duty]:
            open_places[device.job.duty] -= 1
        else:
            moving.insert(0, device)
    if sum(each.has_encoder for each in moving) < open_places[Duty.STANDBY]:  # only those are of use when they stand by
        moving, open_places = free, split.counts
    places = (duty for duty, count in open_places.items() for _ in range(count))
    duties |= {device.id: duty for device, duty in zip(moving, places, strict=True)}
    return [Job(each.has_encoder and _encodes(duties[each.id], split.sharing), duties[each.id]) for each in devices]


def together(devices: Sequence[Device]) -> list[Job]:
    return [Job(each.has_encoder, Duty.BOTH if each.is_free else each.job.duty) for each in devices]


def layout_of(devices: Sequence[Device], jobs: Sequence[Job]) -> Layout:
    layout = defaultdict[Job, float](float)
    for device, job in zip(devices, jobs, strict=True):
        if str(job):
            layout[job] += device.weight
    return dict(layout)


def describe(layout: Layout) -> str:
    """Such as 2E+6PD."""
    jobs = sorted(layout, key=lambda job: ["EPD".index(stage) for stage in str(job)])
    return "+".join(f"{round(layout[job], 1):g}{job}" for job in jobs)


def identical_devices(count: int, has_encoder: bool = True) -> list[Device]:
    return [Device(str(number), Job(has_encoder, Duty.BOTH), has_encoder) for number in range(count)]


def _encodes(duty: Duty, sharing: Sharing) -> bool:
    return duty is Duty.STANDBY or sharing is Sharing.ALL or (sharing is Sharing.PREFILL and duty is Duty.PREFILL)
