"""Follows one sequence through its attempts, and times its tokens as they arrive, however slowly the client reads."""

import time
from bisect import bisect_left
from collections.abc import Sequence

from common.rpc.protocol import FailureKind, Stage, Timed
from common.scheduling.tenant import Priority
from common.telemetry.families import SECONDS
from router.cluster.node import Node
from router.telemetry import metrics
from router.telemetry.record import current_record
from router.telemetry.timeline import TraceSpan


class LatencyRecorder:
    def __init__(self, priority: Priority) -> None:
        self.record = current_record()
        self._priority = priority.name.lower()
        self._counter = metrics.token_counters.by_model_and_priority[self.record.model, self._priority]
        self._last_token_s: float | None = None
        self._attempt: TraceSpan | None = None
        self._decoding: TraceSpan | None = None
        self._tokens = 0

    def begin_attempt(self, choice: int, number: int) -> None:
        self._decoding, self._tokens = None, 0
        if timeline := self.record.timeline:
            self._attempt = timeline.begin("attempt", choice=choice, number=number)

    def on_timed(self, node: Node, timed: Timed) -> None:
        if self.record.timeline and self._attempt:
            span = self.record.timeline.add(node, timed, self._attempt)
            if span.name == Stage.DECODE:
                self._decoding = span

    def on_token(self) -> None:
        now_s, record, counter = time.monotonic(), self.record, self._counter
        if self._last_token_s is not None:
            counter.gaps_s += (gap_s := now_s - self._last_token_s)
            counter.gaps[bisect_left(SECONDS, gap_s)] += 1
        elif record.first_token_s is None:
            record.first_token_s = now_s - record.started_s
            labels = record.model, record.input, self._priority
            metrics.first_token.labels(*labels).observe(record.first_token_s)
        self._last_token_s = now_s
        self._tokens += 1
        counter.tokens += 1
        record.output_tokens += 1

    def on_failover(self, suspects: Sequence[Node], kind: FailureKind) -> None:
        lost = ("drain" if node.is_draining else node.status.role for node in suspects if node.lost)
        metrics.failovers.labels(next(lost, kind)).inc()

    def end_attempt(self, **facts: str) -> None:
        """The first call counts."""
        attempt, self._attempt = self._attempt, None
        if not attempt or not self.record.timeline:
            return
        attempt.end_s = time.monotonic()
        attempt.facts |= facts
        if self._decoding and self._last_token_s:
            self.record.timeline.extend(self._decoding, self._last_token_s)
            self._decoding.facts["tokens"] = max(0, self._tokens - 1)  # prefill gave the first
