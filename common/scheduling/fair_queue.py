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
from common.scheduling.quota import Quota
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
        self.evicted: set[T] = set()
        """Admitted items that were told to go. They stay until their router cancels them."""
        self._places: dict[T, _Place] = {}
        self._flows: dict[Tenant, _Flow] = {}
        self._clocks = dict.fromkeys(Priority, 0.0)
        self._weights = dict.fromkeys(Priority, 0.0)
        self._quota = Quota()
        self._aging = PriorityAging()
        self._background: dict[T, bool] = {}  # those admitted, and whether each was let past higher priorities
        self._serials = count()

    def has_room(self, tenant: Tenant, limit: int) -> bool:
        return self._quota.has_room(tenant, limit)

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
        self._quota.take(tenant)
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
        self._aging.note(priority, ready - {Priority.BACKGROUND} if self._background else ready)
        if priority is Priority.BACKGROUND:
            self._background[item] = is_owed
        self._stop_waiting(item)

    def evict(self, makes_room: Callable[[T, list[T]], bool]) -> list[T]:
        """The newest Background items whose leaving makes room for the next item, if an Interactive one waits.

        One that had waited out its turn is spared, or a steady flow of Interactive work would starve Background.
        """
        urgent = self.next()
        if urgent is None or Priority.INTERACTIVE not in self.heads():
            return []
        candidates = [item for item, is_owed in self._background.items() if not is_owed and item not in self.evicted]
        victims: list[T] = []
        while not makes_room(urgent, [*self.evicted, *victims]):
            if not candidates:
                return []
            victims.append(candidates.pop())
        self.evicted.update(victims)
        return victims

    def remove(self, item: T) -> None:
        self._stop_waiting(item)
        self._background.pop(item, None)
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
            self._quota.give_back(self._places[item].tenant)
