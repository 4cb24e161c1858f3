"""Keeps each model's devices in step with its traffic.

Routers pool their traffic on a node, which names one of them as the leader. That one assigns the duties. They are kept
on the nodes, so a new leader goes on from there, and two leaders that briefly disagree only lose time.
"""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from common.identity import ModelId
from common.rpc.protocol import Assign, Assignment, Offered, OfferedInAll, Role, Stage
from common.scheduling.duty import Duty
from common.scheduling.traffic import Recent, Targets
from router.balance.capacity import CapacityModel
from router.balance.layout import describe, identical_devices, layout_of, together
from router.balance.measurements import Measurements, Site, backlog_of, costs_of, sites_of
from router.balance.meter import TICK_S, TrafficMeter
from router.balance.policy import REMEMBERED_S, Change, decide
from router.balance.search import MOST_DEVICES, SPARE, best_option, fewest_devices
from router.cluster.fleet import Fleet
from router.cluster.groups import NodeGroup
from router.cluster.node import Node

log = logging.getLogger(__name__)

_NO_TRAFFIC = Offered([], Recent())


@dataclass
class _State:
    offered: Offered = field(default_factory=lambda: _NO_TRAFFIC)
    changes_s: list[float] = field(default_factory=list)
    latest_change_ns: int | None = None


class Balancer:
    def __init__(self, fleet: Fleet, meters: dict[ModelId, TrafficMeter], targets: Targets) -> None:
        self._fleet, self._meters, self._targets = fleet, meters, targets
        self._states = defaultdict[ModelId, _State](_State)
        self._turns: dict[ModelId, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """A turn may take longer than a tick, and must not make the meters lose time."""
        due_s = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            while True:
                due_s = max(due_s + TICK_S, time.monotonic())
                await asyncio.sleep(due_s - time.monotonic())
                groups = self._fleet.working_groups()
                for model, meter in list(self._meters.items()):
                    meter.tick()
                    if model not in groups and not meter.recent.counts:
                        del self._meters[model]
                self._turns = {model: turn for model, turn in self._turns.items() if not turn.done()}
                for model in self._states.keys() - groups.keys() - self._turns.keys():
                    del self._states[model]
                for model, group in groups.items():
                    posted = self._post(model, group)
                    if model not in self._turns:
                        self._turns[model] = tasks.create_task(self._turn(model, posted))

    def describe(self) -> list[dict[str, Any]]:
        described = []
        for model, group in self._fleet.working_groups().items():
            latest = _latest_change(group)
            facts = {"reason": latest.reason or None, "changed_at": latest.changed_ns / 1e9 or None}
            layout = _present_layout(sites_of(group))
            described.append({"model": model.name, "revision": model.public_revision, "layout": layout, **facts})
        return described

    def measurements(self) -> list[Measurements]:
        return [
            Measurements(
                model=model.name,
                revision=model.public_revision,
                device=next(iter(group.nodes(Stage.DECODE).values())).status.device or "",
                devices=group.devices,
                has_tower=bool(group.nodes(Stage.ENCODE)),
                costs=costs_of(group),
                max_tokens=group.max_tokens,
                traffic=self._states[model].offered.recent.traffic,
                traffic_s=self._states[model].offered.recent.span_s,
                targets=self._targets,
            )
            for model, group in self._fleet.working_groups().items()
        ]

    async def devices_needed(self) -> dict[ModelId, int]:
        """For each model with workers, how many devices with one should join those that are fixed."""
        needed = {}
        for model, group in self._fleet.working_groups().items():
            if group.ids_of(Role.WORKER):
                sites = sites_of(group)
                count = partial(_devices_needed, self._model(model, group, MOST_DEVICES), sites)
                needed[model] = await asyncio.to_thread(count)
        return needed

    def _post(self, model: ModelId, group: NodeGroup) -> asyncio.Future[OfferedInAll]:
        board, meter = min(group.language_nodes, key=lambda node: node.status.id), self._meters.get(model)
        return board.post(Offered(meter.present, meter.recent) if meter else _NO_TRAFFIC)

    async def _turn(self, model: ModelId, posted: asyncio.Future[OfferedInAll]) -> None:
        try:
            with suppress(TimeoutError):  # the fleet gives a silent node up, and then another is the board
                self._states[model].offered = offered = await asyncio.wait_for(posted, TICK_S)
                if group := self._fleet.working_groups().get(model):
                    await self._balance(model, group, offered.is_leader)
        except Exception:  # requests do not depend on it
            log.exception("could not balance %s", model)

    async def _balance(self, model: ModelId, group: NodeGroup, is_leader: bool) -> None:
        changes_ago_s = self._changes_ago_s(self._states[model], group)
        if not is_leader:
            return
        sites = sites_of(group)
        devices = [site.device for site in sites]
        if group.devices > 1 and any(map(_is_adjustable, sites)):
            change = await asyncio.to_thread(decide, self._model(model, group, len(sites)), devices, changes_ago_s)
        else:
            change = Change(together(devices), "There is nothing to divide.")
        if change and _assign(sites, change):
            log.info("%s now runs as %s. %s", model, describe(layout_of(devices, change.jobs)), change.reason)

    def _changes_ago_s(self, state: _State, group: NodeGroup) -> list[float]:
        """Every router follows them on its own clock, since it may become the leader."""
        now_s, latest_ns = time.monotonic(), _latest_change(group).changed_ns
        if state.latest_change_ns is not None and latest_ns > state.latest_change_ns:
            state.changes_s.append(now_s - TICK_S)
        state.latest_change_ns = latest_ns
        state.changes_s = [at_s for at_s in state.changes_s if now_s - at_s < REMEMBERED_S]
        return [now_s - at_s for at_s in state.changes_s]

    def _model(self, model: ModelId, group: NodeGroup, devices: int) -> CapacityModel | None:
        """It widens the targets that so many devices cannot meet."""
        traffic = self._states[model].offered.present
        if not traffic:
            return None
        costs = costs_of(group)
        return CapacityModel(costs, traffic, self._targets, backlog_of(group, costs, traffic), lenient_for=devices)


def _latest_change(group: NodeGroup) -> Assignment:
    return max((node.status.assignment for node in group.members.values()), key=lambda each: each.changed_ns)


def _present_layout(sites: list[Site]) -> str:
    return describe(layout_of([site.device for site in sites], [site.device.job for site in sites]))


def _is_adjustable(site: Site) -> bool:
    """A fleet of prefill and decode nodes is left as the operator has made it."""
    return site.language is not None and site.language.status.role is Role.WORKER


def _devices_needed(model: CapacityModel | None, sites: list[Site]) -> int:
    """Where no number of devices would meet the targets, more would be wasted, and the present number stands."""
    if model is None:
        return 1
    workers = [site.device for site in sites if _is_adjustable(site)]
    fixed = [site.device for site in sites if not _is_adjustable(site)]
    has_encoder = any(each.has_encoder for each in workers)

    def headroom(count: int) -> float:
        return best_option(model, [*fixed, *identical_devices(count, has_encoder)]).headroom

    return fewest_devices(headroom, SPARE) or len(workers)


def _assign(sites: list[Site], change: Change) -> bool:
    """Whether any node has to change."""
    duties: dict[Node, Duty | None] = {}
    for site, job in zip(sites, change.jobs, strict=True):
        for encoder in site.encoders:  # beside several language nodes, it works if any of them allows it
            duties[encoder] = None if job.encodes or duties.get(encoder, Duty.STANDBY) is None else Duty.STANDBY
        if site.language and _is_adjustable(site) and not site.language.status.assignment.is_pinned:
            duties[site.language] = job.duty
    changed = {node: duty for node, duty in duties.items() if duty != node.status.duty}
    now_ns = time.time_ns()
    for node, duty in changed.items():
        node.assign(Assign(Assignment(duty, False, change.reason, now_ns), by_operator=False))
    return bool(changed)
