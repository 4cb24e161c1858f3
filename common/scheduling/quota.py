"""Who holds the places of a bounded queue, and who may still have one when it is full."""

from collections import Counter

from common.scheduling.tenant import Priority, Tenant

RESERVE_SHARE = 0.25
_INTERACTIVE_SHARE = 0.25  # of the reserve, which a second flood could otherwise use up


class Quota:
    def __init__(self) -> None:
        self._held: Counter[Tenant] = Counter()
        self._by_priority: Counter[Priority] = Counter()

    def held_at(self, priority: Priority) -> int:
        return self._by_priority[priority]

    def has_room(self, tenant: Tenant, limit: int) -> bool:
        """A reserve beyond the limit is for those whom a flood would otherwise lock out."""
        total, reserve = self._by_priority.total(), RESERVE_SHARE * limit
        if total < limit:
            return True
        if tenant.priority is not Priority.INTERACTIVE:
            reserve *= 1 - _INTERACTIVE_SHARE
        elif not self._by_priority[Priority.INTERACTIVE]:  # however small the reserve is
            return True
        share = (self._held[tenant] + 1) / tenant.weight
        return total < limit + reserve and any(
            other.priority < tenant.priority or (other.priority == tenant.priority and count / other.weight > share)
            for other, count in self._held.items()
        )

    def take(self, tenant: Tenant) -> None:
        self._held[tenant] += 1
        self._by_priority[tenant.priority] += 1

    def give_back(self, tenant: Tenant) -> None:
        self._held[tenant] -= 1
        self._by_priority[tenant.priority] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
