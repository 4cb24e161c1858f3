"""The router's memory and temporary disk, shared between requests by priority and fair share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from common.scheduling.quota import RESERVE_SHARE
from common.scheduling.tenant import DEFAULT_TENANT, Tenant
from router.errors import RequestError

_MUCH_MORE = 2  # or clients whose files differ a little would keep displacing each other


class Claim:
    """All that one request holds of the budgets."""

    def __init__(self, tenant: Tenant = DEFAULT_TENANT) -> None:
        self.tenant = tenant
        """It may change once the body has been read."""
        self.is_answering = False
        """Once it has a token, no budget refuses or displaces it."""
        self.unsent_reply_in: Budget | None = None
        """But this one does. A reply that is sent whole could else grow past any bound, and its client has none."""
        self.has_ended = False
        self.budgets: set[Budget] = set()
        self._refusal: RequestError | None = None

    @property
    def was_revoked(self) -> bool:
        return self._refusal is not None

    def is_safe_from(self, budget: "Budget") -> bool:
        return self.is_answering and self.unsent_reply_in is not budget

    def begin_answer(self) -> None:
        if self._refusal:  # it has yet to be cancelled
            raise self._refusal
        self.is_answering = True

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Around the request. `revoke` cancels the block, which then raises the refusal."""
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._refusal is None:
                raise
            raise self._refusal from None
        finally:
            self._end()

    def revoke(self, refusal: RequestError) -> None:
        if not self.has_ended:
            self._refusal = refusal
            self._scope.reschedule(0)
            self._end()

    def _end(self) -> None:
        self.has_ended = True
        for budget in self.budgets:
            budget.release_all(self)


class Budget:
    """When it is full, a request that has a better right than some holder may use a reserve of a quarter more.

    Beyond that, it displaces the newest such holders that have no token yet. They, or else it, get a 503.
    """

    def __init__(self, capacity_bytes: int, flag: str) -> None:
        self.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._flag = flag
        self._sizes: dict[Hashable, int] = {}
        self._holders: Counter[Hashable] = Counter()
        self._things: dict[Claim, set[Hashable]] = {}  # the oldest claim first

    def hold(self, claim: Claim, thing: Hashable, size_bytes: int) -> None:
        """Call this again when the thing grows. One that several requests hold counts once."""
        if claim.has_ended:
            raise self._refusal()
        growth_bytes = size_bytes - self._sizes.get(thing, 0)
        victims = [] if claim.is_safe_from(self) else self._victims(claim, growth_bytes)
        if victims is None:
            raise self._refusal()
        if thing not in self._things.setdefault(claim, set()):
            self._things[claim].add(thing)
            self._holders[thing] += 1
            claim.budgets.add(self)
        self._sizes[thing] = size_bytes
        self.used_bytes += growth_bytes
        for victim in victims:
            victim.revoke(self._refusal())

    def check(self, claim: Claim, size_bytes: int) -> None:
        """Raises what `hold` would."""
        if self._victims(claim, size_bytes) is None:
            raise self._refusal()

    def release(self, claim: Claim, thing: Hashable) -> None:
        if thing not in self._things.get(claim, ()):
            return
        self._things[claim].remove(thing)
        self._holders[thing] -= 1
        if not self._holders[thing]:
            del self._holders[thing]
            self.used_bytes -= self._sizes.pop(thing)

    def release_all(self, claim: Claim) -> None:
        for thing in list(self._things.get(claim, ())):
            self.release(claim, thing)
        self._things.pop(claim, None)

    def _victims(self, claim: Claim, growth_bytes: int) -> list[Claim] | None:
        """Those who must leave for it to grow, or None if it may not."""
        if growth_bytes <= 0 or self.used_bytes + growth_bytes <= self._capacity_bytes:
            return []
        outranked = self._outranked(claim.tenant, growth_bytes)
        if not outranked:
            return None
        excess_bytes = self.used_bytes + growth_bytes - (1 + RESERVE_SHARE) * self._capacity_bytes
        candidates = [each for each in outranked if not each.is_safe_from(self)]
        victims, leaving = [], Counter[Hashable]()
        while excess_bytes > 0:
            if not candidates:
                return None
            victims.append(victim := candidates.pop())
            leaving.update(things := self._things[victim])
            excess_bytes -= sum(self._sizes[thing] for thing in things if leaving[thing] == self._holders[thing])
        return victims

    def _outranked(self, tenant: Tenant, growth_bytes: int) -> list[Claim]:
        """The last has the least right: the newest of the client that holds the most, in the lowest priority."""
        held = Counter({tenant: growth_bytes})
        for claim, things in self._things.items():
            held[claim.tenant] += sum(self._sizes[thing] for thing in things)

        def has_less_right(other: Tenant) -> bool:
            if other.priority is not tenant.priority:
                return other.priority < tenant.priority
            return held[other] / other.weight >= _MUCH_MORE * held[tenant] / tenant.weight

        outranked = [claim for claim, things in self._things.items() if things and has_less_right(claim.tenant)]
        return sorted(outranked, key=lambda each: (-each.tenant.priority, held[each.tenant] / each.tenant.weight))

    def _refusal(self) -> RequestError:
        return RequestError(f"the router's {self._flag} is used up", status=503, code="overloaded")
