"""Counts the requests that a router gets for a model, as they arrive. What nodes finish would hide an overload."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from statistics import fmean

from common.scheduling.traffic import Recent, RequestClass, Traffic, merged
from router.deadlines.policy import Reservation
from router.request import Prompt

TICK_S = 0.5

_PRESENT_TICKS = 120
_RECENT_MINUTES = 10
_SHIFT_EVIDENCE, _EVIDENCE_PER_CLASS = 20, 2  # of the G-test
_USUAL_LENGTH, _LENGTHS_KEPT = 256, 64


class TrafficMeter:
    """In its lists, a class's rate is a count."""

    def __init__(self) -> None:
        self._arrivals: Traffic = []
        self._ticks = deque[Traffic](maxlen=_PRESENT_TICKS)  # since the last shift
        self._minutes = deque[_Minute](maxlen=_RECENT_MINUTES)
        self._tick = 0
        self._lengths = {has_media: deque[tuple[int, bool]](maxlen=_LENGTHS_KEPT) for has_media in (False, True)}

    @contextmanager
    def counting(self, prompt: Prompt, reservation: Reservation, output: list[int], max_tokens: int) -> Iterator[None]:
        """Around a sequence's whole life. Its reservation knows what is cached, but may be for several sequences."""
        has_media, tokens = bool(prompt.pieces), len(prompt.token_ids)
        all_rows = sum(piece.rows for _, piece in prompt.pieces)
        rows = min(all_rows, reservation.rows)
        pieces = len(prompt.pieces) * rows / all_rows if has_media else 0
        sizes = rows, pieces, max(1, min(tokens, reservation.prompt_tokens)), tokens
        self.add(RequestClass(1, has_media, *sizes, self._expected_length(has_media, max_tokens)))
        try:
            yield
        finally:
            if output:
                self._lengths[has_media].append((len(output), len(output) >= max_tokens))

    def add(self, request: RequestClass) -> None:
        self._arrivals.append(request)

    def tick(self) -> None:
        """Call this every `TICK_S`."""
        arrivals, self._arrivals = merged(self._arrivals), []
        self._ticks.append(arrivals)
        for _ in range(_ticks_before_shift(list(self._ticks))):
            self._ticks.popleft()
        if self._tick % _PRESENT_TICKS == 0:
            self._minutes.append(_Minute())
        self._tick += 1
        if arrivals:
            self._minutes[-1].add(arrivals, self._tick)

    @property
    def present(self) -> Traffic:
        """Since the last shift, but of a minute at most."""
        return merged(chain(*self._ticks), 1 / (TICK_S * max(1, len(self._ticks))))

    @property
    def recent(self) -> Recent:
        """From the first to the last request of about ten minutes."""
        return Recent.pooled(
            Recent(each.traffic, TICK_S * (1 + self._tick - each.first_tick), TICK_S * (self._tick - each.last_tick))
            for each in self._minutes
        )

    def _expected_length(self, has_media: bool, max_tokens: int) -> float:
        """An answer that a lower limit has cut says nothing about this one."""
        telling = [
            min(length, max_tokens)
            for length, was_cut in self._lengths[has_media]
            if length >= max_tokens or not was_cut
        ]
        return fmean(telling) if telling else min(max_tokens, _USUAL_LENGTH)


class _Minute:
    def __init__(self) -> None:
        self.traffic: Traffic = []
        self.first_tick = self.last_tick = 0

    def add(self, arrivals: Traffic, tick: int) -> None:
        self.traffic = merged([*self.traffic, *arrivals])
        self.first_tick, self.last_tick = self.first_tick or tick, tick


def _ticks_before_shift(ticks: list[Traffic]) -> int:
    """0 if chance explains how the latest arrivals differ from the earlier ones."""
    totals, later = Counter[object](), Counter[object]()
    for each in chain(*ticks):
        totals[each.key] += round(each.rate)
    strongest, found = _SHIFT_EVIDENCE + _EVIDENCE_PER_CLASS * float(len(totals)), 0
    for start in reversed(range(1, len(ticks) if totals else 0)):
        for each in ticks[start]:
            later[each.key] += round(each.rate)
        share = 1 - start / len(ticks)
        evidence = sum(
            _deviance(later[key], share * total) + _deviance(total - later[key], (1 - share) * total)
            for key, total in totals.items()
        )
        if evidence > strongest:
            strongest, found = evidence, start
    return found


def _deviance(count: int, expected: float) -> float:
    return 2 * count * math.log(count / expected) if count else 0
