"""A router that is told to end takes no new work, and sees through what it has."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from router.cluster.fleet import Fleet
from router.errors import RequestError

log = logging.getLogger(__name__)

STRAGGLER_S = 2
"""How long a request that comes too late may take to arrive, and still be told so."""
_LAST_WORDS_S = 0.3


def cut_short() -> RequestError:
    message = "the router has shut down before this request ended, at a signal or after its --drain-timeout-s"
    return RequestError(message, status=503, code="draining")


class Drain:
    def __init__(self, fleet: Fleet, timeout_s: float) -> None:
        self.has_begun = False
        self._fleet = fleet
        self._timeout_s = timeout_s
        self._open: set[asyncio.Future[None]] = set()
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    def check(self) -> None:
        if self.has_begun:
            raise RequestError("this router is shutting down", status=503, code="draining")

    @contextmanager
    def holding(self) -> Iterator[asyncio.Future[None]]:
        """Around a request, until its last byte is written. The future is done when it must give up."""
        self._open.add(is_over := asyncio.get_running_loop().create_future())
        self._is_idle.clear()
        try:
            yield is_over
        finally:
            self._open.remove(is_over)
            if not self._open:
                self._is_idle.set()

    async def run(self, at_once: bool) -> None:
        self.has_begun = True
        if not at_once:
            log.info("draining %d requests", len(self._open))
            await self._wait(self._timeout_s)
        self._fleet.close(cut_short())  # which streams pass on as their last event
        await self._wait(_LAST_WORDS_S)
        for is_over in self._open:
            is_over.cancel()
        await self._wait(_LAST_WORDS_S)

    async def _wait(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), timeout_s)
