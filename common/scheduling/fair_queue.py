"""The order of a node's work: by priority, and within one by start-time fair queuing between clients.

Each priority has a virtual clock. An item starts, on that clock, where its client's previous one ends, so a flood
queues up behind itself and a newcomer starts now.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from typing import Generic, TypeVar

from common.scheduling.aging import PriorityAging
from common.scheduling.tenant import Priority, Tenant

T = TypeVar("T")
Rank = tuple[int, float, int, int]


@dataclass
class _Flow:
    end: float = 0.0
    items: int = 0


@dataclass(frozen=True)
class _Place:
    tenant: Tenant
    cost: int
    start: float
    rank: Rank
    is_behind_its_own: bool


class FairQueue(Generic[T]):
    """An item waits from `add` to `admit`, and counts against its client's share until `remove`."""

    def __init__(self) -> None:
        self.waiting: list[T] = []
        self.admitted: dict[T, bool] = {}
        """The oldest first, with whether each had waited out its turn."""
        self.evicted: set[T] = set()
        """Admitted items that were told to go, until they are removed."""
        self._places: dict[T, _Place] = {}
        self._flows: dict[Tenant, _Flow] = {}
        self._clocks = dict.fromkeys(Priority, 0.0)
        self._weights = dict.fromkeys(Priority, 0.0)
        self._aging = PriorityAging()
        self._serials = count()

    def __contains__(self, item: T) -> bool:
        return item in self._places

    def add(self, item: T, tenant: Tenant, cost: int, arrival_ns: int = 0, beside: T | None = None) -> None:
        """An item of no cost, such as a resumed request, starts now. One `beside` another starts with that."""
        priority = tenant.priority
        if tenant not in self._flows:
            self._flows[tenant] = _Flow()
            self._weights[priority] += tenant.weight
        flow, now = self._flows[tenant], self._now(priority)
        start = max(now, flow.end) if cost else now
        flow.end, flow.items = max(now, flow.end) + cost / tenant.weight, flow.items + 1
        if beside in self._places:
            start = self._places[beside].start
        self._places[item] = _Place(
            tenant, cost, start, (-priority, start, arrival_ns, next(self._serials)), start > now
        )
        insort(self.waiting, item, key=self.rank)

    def rank(self, item: T) -> Rank:
        return self._places[item].rank

    def priority(self, item: T) -> Priority:
        return self._places[item].tenant.priority

    def heads(self) -> dict[Priority, T]:
        """The first waiting item of each priority, the highest first."""
        indexes = map(self._first_index, reversed(Priority))
        firsts = [self.waiting[index] for index in indexes if index < len(self.waiting)]
        return {self.priority(item): item for item in firsts}

    def next(self, most: Priority = Priority.INTERACTIVE) -> T | None:
        heads = {priority: item for priority, item in self.heads().items() if priority <= most}
        return heads[self._aging.choose(heads)] if heads else None

    def admit(self, item: T) -> None:
        priority, ready = self.priority(item), set(self.heads())
        is_owed = self._aging.is_overdue(priority)
        if Priority.BACKGROUND in ready and Priority.BACKGROUND in map(self.priority, self.admitted):
            ready.remove(Priority.BACKGROUND)  # it is not being passed over
        self._aging.note(priority, ready)
        self.admitted[item] = is_owed
        self._stop_waiting(item)

    def suspend(self, item: T) -> None:
        """It neither waits nor is admitted, but keeps its place for `requeue`."""
        self._stop_waiting(item)
        self.admitted.pop(item, None)

    def requeue(self, item: T) -> None:
        self.suspend(item)
        insort(self.waiting, item, key=self.rank)

    def evict(self, head: T, gives_way: Callable[[T], bool], makes_room: Callable[[T, list[T]], bool]) -> list[T]:
        """Of the items that give way, the least urgent and newest whose leaving makes room for `head`.

        One that had waited out its turn is spared, or a steady flow of urgent work would starve its priority.
        """
        unowed = (item for item, is_owed in self.admitted.items() if not is_owed and item not in self.evicted)
        candidates = sorted(filter(gives_way, unowed), key=self.priority, reverse=True)
        if not candidates or not makes_room(head, [*self.evicted, *candidates]):
            return []
        victims: list[T] = []
        while not makes_room(head, [*self.evicted, *victims]):
            victims.append(candidates.pop())
        self.evicted.update(victims)
        return victims

    def remove(self, item: T) -> None:
        self.suspend(item)
        self.evicted.discard(item)
        place = self._places.pop(item)
        tenant, flow = place.tenant, self._flows[place.tenant]
        self._clocks[tenant.priority] += place.cost / max(tenant.weight, self._weights[tenant.priority])
        flow.items -= 1
        if not flow.items:
            del self._flows[tenant]
            self._weights[tenant.priority] -= tenant.weight

    def _now(self, priority: Priority) -> float:
        """Work that is cancelled, or ends in a burst, runs the clock past a flood. Newcomers must not follow it."""
        for item in islice(self.waiting, self._first_index(priority), None):
            place = self._places[item]
            if place.tenant.priority is not priority or place.start >= self._clocks[priority]:
                break
            if place.is_behind_its_own:
                return place.start
        return self._clocks[priority]

    def _first_index(self, priority: Priority) -> int:
        return bisect_left(self.waiting, (-priority, -1.0, 0, 0), key=self.rank)

    def _stop_waiting(self, item: T) -> None:
        index = bisect_left(self.waiting, self.rank(item), key=self.rank)
        if self.waiting[index : index + 1] == [item]:
            del self.waiting[index]
