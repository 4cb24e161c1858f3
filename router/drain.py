"""A router that is told to end takes no new work, and sees through what it has."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from router.errors import RequestError
from router.fleet import Fleet

log = logging.getLogger(__name__)

_LAST_WORDS_S = 1


class Drain:
    def __init__(self, fleet: Fleet, timeout_s: float) -> None:
        self.has_begun = False
        self._fleet = fleet
        self._timeout_s = timeout_s
        self._open = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    def check(self) -> None:
        if self.has_begun:
            raise RequestError("this router is shutting down", status=503, code="draining")

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Around a request, until its last byte is written."""
        self._open += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._open -= 1
            if not self._open:
                self._is_idle.set()

    async def run(self) -> None:
        log.info("draining %d requests", self._open)
        self.has_begun = True
        await self._wait(self._timeout_s)
        message = "the router has shut down, and its --drain-timeout-s ran out before this request ended"
        self._fleet.end_attempts(RequestError(message, status=503, code="draining"))
        await self._wait(_LAST_WORDS_S)

    async def _wait(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), timeout_s)
