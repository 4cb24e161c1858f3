"""Requests and tokens per minute, as buckets that hold a minute's worth and refill steadily."""

import math
import time
from collections.abc import Callable

from router.errors import RequestError


class _Bucket:
    def __init__(self, per_minute: int | None, unit: str, clock: Callable[[], float]) -> None:
        self._capacity = per_minute
        self._unit = unit
        self._clock = clock
        self._level, self._at_s = float(per_minute or 0), clock()

    def check(self, amount: int) -> None:
        """More than a minute's worth needs a full bucket, and leaves a debt. Else it could never be served."""
        self.spend(0)
        if self._capacity and (short := min(amount, self._capacity) - self._level) > 0:
            message = f"this key is at its limit of {self._capacity} {self._unit} per minute"
            wait_s = math.ceil(60 * short / self._capacity)
            raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after_s=wait_s)

    def spend(self, amount: int) -> None:
        if self._capacity:
            now_s = self._clock()
            level = min(self._capacity, self._level + (now_s - self._at_s) * self._capacity / 60)
            self._level, self._at_s = min(self._capacity, level - amount), now_s


class RateLimits:
    def __init__(self, requests: int | None, tokens: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.requests = _Bucket(requests, "requests", clock)
        self.tokens = _Bucket(tokens, "tokens", clock)


class TokenCharge:
    """One request's draw on its key's limits. Raises a 429, and then has taken nothing."""

    def __init__(self, limits: RateLimits, estimated_tokens: int) -> None:
        limits.requests.check(1)
        limits.tokens.check(estimated_tokens)
        limits.requests.spend(1)
        limits.tokens.spend(estimated_tokens)
        self.used_tokens = 0
        self._limits = limits
        self._tokens = estimated_tokens

    def raise_to(self, tokens: int) -> None:
        if tokens > self._tokens:
            self._hold(0)
            try:
                self._limits.tokens.check(tokens)
            except RequestError:
                self._limits.requests.spend(-1)
                raise
            self._hold(tokens)

    def settle(self) -> None:
        self._hold(self.used_tokens)

    def _hold(self, tokens: int) -> None:
        self._limits.tokens.spend(tokens - self._tokens)
        self._tokens = tokens
