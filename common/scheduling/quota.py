"""Who holds the places of a bounded queue, and who may still have one when it is full."""

from collections import Counter

from common.scheduling.tenant import Tenant

_RESERVE_SHARE = 0.25


class Quota:
    def __init__(self) -> None:
        self._held: Counter[Tenant] = Counter()
        self._total = 0

    def has_room(self, tenant: Tenant, limit: int) -> bool:
        """A reserve beyond the limit is for those whom a flood would otherwise lock out."""
        if self._total < limit:
            return True
        share = (self._held[tenant] + 1) / tenant.weight
        return self._total < limit * (1 + _RESERVE_SHARE) and any(
            other.priority < tenant.priority or (other.priority == tenant.priority and count / other.weight > share)
            for other, count in self._held.items()
        )

    def take(self, tenant: Tenant) -> None:
        self._held[tenant] += 1
        self._total += 1

    def give_back(self, tenant: Tenant) -> None:
        self._held[tenant] -= 1
        self._total -= 1
        if not self._held[tenant]:
            del self._held[tenant]
