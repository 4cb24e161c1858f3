"""Times each request on a node, for the node's metrics and for the trace that its router keeps."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from common.node.metrics import NodeMetrics
from common.rpc.protocol import FailureKind, Stage, Timed, Work
from common.telemetry.logs import about
from common.transfer.outbox import Delivery

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Timing:
    request_id: str
    is_traced: bool
    queued_s: float
    work_s: float = 0
    steps: int = 0
    is_decoding: bool = False


class RequestTimer:
    """A call about an attempt that has left does nothing."""

    def __init__(self, metrics: NodeMetrics, tell: Callable[[Timed], None]) -> None:
        self._metrics = metrics
        self._tell = tell
        self._timings: dict[int, _Timing] = {}

    def arrive(self, work: Work) -> None:
        if work.attempt not in self._timings:
            self._timings[work.attempt] = _Timing(work.request_id, work.is_traced, time.monotonic())

    def requeue(self, attempt: int) -> None:
        """Until now it has waited for another node, not for this one."""
        if timing := self._timings.get(attempt):
            timing.queued_s = time.monotonic()

    def step(self, attempt: int, started_s: float, stage: Stage, /, **facts: int) -> None:
        timing = self._timings.get(attempt)
        if timing is None:
            return
        now_s = time.monotonic()
        if not timing.steps:
            timing.queued_s = min(timing.queued_s, started_s)  # another request's piece may be this one's too
            self._metrics.queue.observe(started_s - timing.queued_s)
            if timing.is_traced:
                self._tell(Timed(attempt, "queue", timing.queued_s, started_s, now_s, {}))
        if timing.is_traced:
            self._tell(Timed(attempt, stage, started_s, now_s, now_s, {**facts}))
        timing.is_decoding = stage is Stage.DECODE
        timing.steps += 1
        timing.work_s += now_s - started_s

    def decode_step(self, attempts: list[int], started_s: float) -> None:
        """A trace is told only of the first."""
        took_s = time.monotonic() - started_s
        for attempt in attempts:
            timing = self._timings.get(attempt)
            if timing and timing.is_decoding:
                timing.steps += 1
                timing.work_s += took_s
            else:
                self.step(attempt, started_s, Stage.DECODE)

    def found_cached(self, attempt: int, **facts: int) -> None:
        if (timing := self._timings.get(attempt)) and timing.is_traced:
            now_s = time.monotonic()
            self._tell(Timed(attempt, "cached", now_s, now_s, now_s, {**facts}))

    def delivered(self, attempt: int | None, delivery: Delivery) -> None:
        now_s, transport = time.monotonic(), delivery.transport.value
        self._metrics.transfer.labels(transport).observe(now_s - delivery.last_part_s)
        self._metrics.transfer_bytes.labels(transport).inc(delivery.size_bytes)
        if attempt is not None and (timing := self._timings.get(attempt)) and timing.is_traced:
            facts: dict[str, int | str] = {"transport": transport, "bytes": delivery.size_bytes}
            self._tell(Timed(attempt, "transfer", delivery.last_part_s, now_s, now_s, facts))

    def fail(self, attempt: int, kind: FailureKind) -> None:
        """The reason may quote the prompt, and so goes only to the router."""
        if timing := self._timings.get(attempt):
            # A hand-off also breaks when the peer hears of a cancel first. Only the router can tell, and it warns.
            level = logging.DEBUG if kind is FailureKind.TRANSFER else logging.WARNING
            log.log(level, "could not go on with a request", extra=about(timing.request_id, cause=kind))

    def leave(self, attempt: int) -> None:
        if timing := self._timings.pop(attempt, None):
            if timing.steps:
                self._metrics.work.observe(timing.work_s)
            log.debug(
                "a request left", extra=about(timing.request_id, steps=timing.steps, work_s=round(timing.work_s, 4))
            )
