"""The spans of one request on every node, brought to this router's clock."""

import math
import time
from dataclasses import dataclass, replace

from common.rpc.protocol import Timed
from router.cluster.node import Node

MAX_SPANS = 2000


@dataclass(slots=True)
class TraceSpan:
    name: str
    role: str
    node: str
    start_s: float
    end_s: float
    facts: dict[str, int | str]
    parent: "TraceSpan | None" = None


class Timeline:
    """Nodes' clocks need not agree. The message that took least time gives each clock's offset."""

    def __init__(self) -> None:
        self.dropped = 0
        self._spans: list[TraceSpan] = []
        self._offsets_s: dict[str, float] = {}

    def begin(self, name: str, **facts: int | str) -> TraceSpan:
        """A span of the router's own. The caller sets its end."""
        now_s = time.monotonic()
        return self._keep(TraceSpan(name, "router", "", now_s, now_s, facts))

    def add(self, node: Node, timed: Timed, parent: TraceSpan) -> TraceSpan:
        id_ = node.status.id
        self._offsets_s[id_] = min(self._offsets_s.get(id_, math.inf), time.monotonic() - timed.sent_s)
        return self._keep(TraceSpan(timed.name, node.status.role, id_, timed.start_s, timed.end_s, timed.facts, parent))

    def extend(self, span: TraceSpan, end_s: float) -> None:
        """Let a node's span last until a time on the router's clock."""
        span.end_s = max(span.end_s, end_s - self._offsets_s[span.node])

    def spans(self) -> list[TraceSpan]:
        """Each after its parent. The router's own are not copies, so parents keep their identity."""
        offsets_s = self._offsets_s
        return [
            replace(span, start_s=span.start_s + offsets_s[span.node], end_s=span.end_s + offsets_s[span.node])
            if span.node
            else span
            for span in self._spans
        ]

    def _keep(self, span: TraceSpan) -> TraceSpan:
        if len(self._spans) < MAX_SPANS:
            self._spans.append(span)
        else:
            self.dropped += 1
        return span
