"""Places that clients share, such as threads or connections, given out by priority and fair share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from common.scheduling.fair_queue import FairQueue
from common.scheduling.quota import Quota
from common.scheduling.tenant import Priority, Tenant

T = TypeVar("T")


@dataclass(eq=False)
class _Turn:
    tenant: Tenant
    granted: asyncio.Future[None]


class FairSemaphore:
    """Background work gets at most half the places, and those whom a flood would hold up get `Quota`'s reserve.

    The callers' own number bounds its queue.
    """

    def __init__(self, places: int) -> None:
        self._places = places
        self._queue = FairQueue[_Turn]()
        self._quota = Quota()

    @asynccontextmanager
    async def place(self, tenant: Tenant) -> AsyncIterator[None]:
        release = await self.acquire(tenant)
        try:
            yield
        finally:
            release()

    async def acquire(self, tenant: Tenant) -> Callable[[], None]:
        """Returns the function that gives the place back."""
        turn = _Turn(tenant, asyncio.get_running_loop().create_future())

        def release() -> None:
            if turn in self._queue.admitted:
                self._quota.give_back(tenant)
            self._queue.remove(turn)
            self._grant()

        self._queue.add(turn, tenant, 1)
        self._grant()
        try:
            await turn.granted
        except asyncio.CancelledError:
            release()
            raise
        return release

    def _grant(self) -> None:
        while heads := [turn for turn in self._queue.heads().values() if self._has_room(turn.tenant)]:
            due = self._queue.next()
            turn = due if due in heads else heads[0]
            self._queue.admit(turn)
            self._quota.take(turn.tenant)
            if not turn.granted.cancelled():  # else it is about to give the place back
                turn.granted.set_result(None)

    def _has_room(self, tenant: Tenant) -> bool:
        if tenant.priority is Priority.BACKGROUND and self._quota.held_at(tenant.priority) >= max(1, self._places // 2):
            return False
        return self._quota.has_room(tenant, self._places)


class FairExecutor:
    """Threads behind a `FairSemaphore`."""

    def __init__(self, threads: int, name: str) -> None:
        self._semaphore = FairSemaphore(threads)
        self._threads = ThreadPoolExecutor(2 * threads + 1, name)  # enough for the reserve too

    async def run(self, tenant: Tenant, work: Callable[[], T]) -> T:
        """A thread cannot be stopped, so after a cancel its work keeps the place until it ends."""

        def finish(result: asyncio.Future[T]) -> None:
            release()
            if not result.cancelled():
                result.exception()  # or asyncio would log one that nobody awaits any more

        release = await self._semaphore.acquire(tenant)
        result = asyncio.get_running_loop().run_in_executor(self._threads, work)
        result.add_done_callback(finish)
        return await asyncio.shield(result)
