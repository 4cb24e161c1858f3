"""`return_timeline`: a request's trace in its own reply, where no other router or collector is needed to find it."""

from collections.abc import Callable

from common.api.fields import Strict
from router.api.replies import TimelineSpan, WithTimeline
from router.telemetry.record import Record, current_record
from router.telemetry.timeline import Timeline


class TimelineOption(Strict):
    return_timeline: bool | None = None
    """Adds what each node did for this request, and when: to the reply, or to a stream's last event."""

    def start_timeline(self) -> Callable[[], WithTimeline]:
        """Call this before the work, and its result afterwards, for the fields to add."""
        if not self.return_timeline:
            return lambda: {}
        record = current_record()
        record.timeline = timeline = record.timeline or Timeline()
        return lambda: {"timeline": _described(record, timeline)}


def _described(record: Record, timeline: Timeline) -> list[TimelineSpan]:
    return [
        TimelineSpan(
            name=span.name,
            role=span.role,
            node=span.node,
            start_s=round(span.start_s - record.started_s, 6),
            duration_s=round(span.end_s - span.start_s, 6),
            facts=span.facts,
        )
        for span in sorted(timeline.spans(), key=lambda span: span.start_s)
    ]
