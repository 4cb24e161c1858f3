"""An attempt's tokens on their way to its reader."""

import asyncio
from collections import deque

from common.scheduling.sampling_params import Logprobs
from router.errors import RequestError

SampledToken = tuple[int, Logprobs | None]

_LONGEST_RUN = 32  # a reader that has fallen behind lets others have the event loop after so many


class TokenQueue:
    """Holds at most `max_tokens`. Its one timer is not renewed for each token, which would cost more than the token."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._loop = asyncio.get_running_loop()
        self._events: deque[SampledToken | Exception] = deque()
        self._run = 0
        self._reader: asyncio.Future[None] | None = None
        self._waiting_since_s = self._loop.time()
        self._timer = self._loop.call_later(timeout_s, self._check)

    @property
    def has_token(self) -> bool:
        return bool(self._events) and self._run < _LONGEST_RUN and not isinstance(self._events[0], Exception)

    def put(self, event: SampledToken | Exception) -> None:
        self._events.append(event)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> SampledToken:
        if not self._events:
            self._reader, self._waiting_since_s = self._loop.create_future(), self._loop.time()
            await self._reader
            self._run = 0
        elif self._run >= _LONGEST_RUN:
            await asyncio.sleep(0)
            self._run = 0
        self._run += 1
        if isinstance(event := self._events.popleft(), Exception):
            raise event
        return event

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        is_waiting = self._reader and not self._reader.done()
        left_s = self._timeout_s - (self._loop.time() - self._waiting_since_s if is_waiting else 0)
        if left_s > 0:
            self._timer = self._loop.call_later(max(left_s, 0.001), self._check)
        else:
            self.put(RequestError(f"no token came for {self._timeout_s:g} s", status=504, code="stalled"))
