"""Times each request's visit to a node, for the node's metrics and for the trace that its router keeps."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from common.node.metrics import NodeMetrics
from common.rpc.protocol import FailureKind, Role, Timed, Work
from common.telemetry.logs import about
from common.transfer.outbox import Delivery

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Visit:
    request_id: str
    is_traced: bool
    queued_s: float
    work_s: float = 0
    steps: int = 0
    is_decoding: bool = False


class Journal:
    """A call about an attempt that has left does nothing."""

    def __init__(self, role: Role, metrics: NodeMetrics, tell: Callable[[Timed], None]) -> None:
        self._role = role
        self._metrics = metrics
        self._tell = tell
        self._visits: dict[int, _Visit] = {}

    def arrive(self, work: Work) -> None:
        if work.attempt not in self._visits:
            self._visits[work.attempt] = _Visit(work.request_id, work.is_traced, time.monotonic())

    def requeue(self, attempt: int) -> None:
        """Until now it has waited for another node, not for this one."""
        if visit := self._visits.get(attempt):
            visit.queued_s = time.monotonic()

    def step(self, attempt: int, started_s: float, kind: Role | None = None, /, **facts: int) -> None:
        """`kind` is the node's role unless given. Of decoding steps only the first is told."""
        visit = self._visits.get(attempt)
        if visit is None:
            return
        now_s = time.monotonic()
        if not visit.steps:
            visit.queued_s = min(visit.queued_s, started_s)  # another request's piece may be this one's too
            self._metrics.queue.observe(started_s - visit.queued_s)
            if visit.is_traced:
                self._tell(Timed(attempt, "queue", visit.queued_s, started_s, now_s, {}))
        kind = kind or self._role
        if visit.is_traced and not visit.is_decoding:
            self._tell(Timed(attempt, kind, started_s, now_s, now_s, {**facts}))
        visit.is_decoding = kind is Role.DECODE
        visit.steps += 1
        visit.work_s += now_s - started_s

    def found_cached(self, attempt: int, **facts: int) -> None:
        if (visit := self._visits.get(attempt)) and visit.is_traced:
            now_s = time.monotonic()
            self._tell(Timed(attempt, "cached", now_s, now_s, now_s, {**facts}))

    def delivered(self, attempt: int | None, delivery: Delivery) -> None:
        now_s, transport = time.monotonic(), delivery.transport.value
        self._metrics.transfer.labels(transport).observe(now_s - delivery.last_part_s)
        self._metrics.transfer_bytes.labels(transport).inc(delivery.size_bytes)
        if attempt is not None and (visit := self._visits.get(attempt)) and visit.is_traced:
            facts: dict[str, int | str] = {"transport": transport, "bytes": delivery.size_bytes}
            self._tell(Timed(attempt, "transfer", delivery.last_part_s, now_s, now_s, facts))

    def fail(self, attempt: int, kind: FailureKind) -> None:
        """The reason may quote the prompt, and so goes only to the router."""
        if visit := self._visits.get(attempt):
            # A hand-off also breaks when the peer hears of a cancel first. Only the router can tell, and it warns.
            level = logging.DEBUG if kind is FailureKind.TRANSFER else logging.WARNING
            log.log(level, "could not go on with a request", extra=about(visit.request_id, cause=kind))

    def leave(self, attempt: int) -> None:
        if visit := self._visits.pop(attempt, None):
            if visit.steps:
                self._metrics.work.observe(visit.work_s)
            log.debug("a request left", extra=about(visit.request_id, steps=visit.steps, work_s=round(visit.work_s, 4)))
