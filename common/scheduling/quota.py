"""Who holds the places of a bounded queue, and who may still have one when it is full."""

from collections import Counter

from common.scheduling.tenant import Claim

_RESERVE_SHARE = 0.25


class Holdings:
    def __init__(self) -> None:
        self._held: Counter[Claim] = Counter()
        self._total = 0

    def has_room(self, claim: Claim, limit: int) -> bool:
        """A reserve beyond the limit is for those whom a flood would otherwise lock out."""
        if self._total < limit:
            return True
        share = (self._held[claim] + 1) / claim.weight
        return self._total < limit * (1 + _RESERVE_SHARE) and any(
            other.priority < claim.priority or (other.priority == claim.priority and count / other.weight > share)
            for other, count in self._held.items()
        )

    def take(self, claim: Claim) -> None:
        self._held[claim] += 1
        self._total += 1

    def give_back(self, claim: Claim) -> None:
        self._held[claim] -= 1
        self._total -= 1
        if not self._held[claim]:
            del self._held[claim]
