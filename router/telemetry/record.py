"""What is known of one request as it goes. At its end, this becomes metrics, a trace and a line in the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from opentelemetry import trace

from common.rpc.protocol import REQUEST_ID
from common.telemetry.logs import about
from router.errors import RequestError
from router.telemetry import metrics
from router.telemetry.timeline import Timeline
from router.telemetry.traces import Traces

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
NATIVE_ROUTE = "/v1/native"
_MAX_GIVEN_ID = 128


@dataclass
class Record:
    id: str = ""
    trace_id: str = ""
    timeline: Timeline | None = None
    """Only if somebody will read it."""
    started_s: float = field(default_factory=lambda: time.monotonic())
    model: str = ""
    input: str = "text"
    status: int = 200
    code: str = ""
    first_token_s: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def is_refused(self) -> bool:
        return self.code in metrics.REFUSAL_CODES and not self.output_tokens

    @contextmanager
    def taking_in(self, has_media: bool) -> Iterator[None]:
        self.input, started_s = "media" if has_media else "text", time.monotonic()
        span = self.timeline.begin("intake") if self.timeline else None
        try:
            yield
            metrics.intake.labels(self.model, self.input).observe(time.monotonic() - started_s)
        finally:
            if span:
                span.end_s = time.monotonic()

    def fail(self, error: RequestError) -> None:
        self.status, self.code = error.status, error.code or ""

    def about(self, **fields: object) -> dict[str, object]:
        return about(self.id, trace_id=self.trace_id, **fields)


_current = ContextVar[Record]("record")


def current_record() -> Record:
    """That of the request which this task serves. Outside one, a record that nobody reads."""
    return _current.get(None) or Record()


def request_id(headers: Mapping[str, str]) -> str:
    """The client's own, if it is fit for a log and a header."""
    given = headers.get("x-request-id", "")
    return given if len(given) <= _MAX_GIVEN_ID and re.fullmatch(REQUEST_ID, given) else secrets.token_hex(16)


@contextmanager
def recording(traces: Traces, route: str, id_: str, headers: Mapping[str, str]) -> Iterator[Record]:
    root = traces.begin(route if route == NATIVE_ROUTE else f"POST {route}", headers)
    context = root.get_span_context()
    trace_id = trace.format_trace_id(context.trace_id) if context.is_valid else ""
    record = Record(id_, trace_id, Timeline() if root.is_recording() else None)
    token = _current.set(record)
    try:
        with metrics.in_progress.track_inprogress():
            yield record
    except asyncio.CancelledError:
        record.status = CLIENT_LEFT
        raise
    finally:
        _current.reset(token)
        _count(record)
        _log(record, route)
        if root.is_recording():
            _export(record, route, traces, root)


def _count(record: Record) -> None:
    metrics.requests.labels(record.model, record.status).inc()
    if record.is_refused:
        metrics.refusals.labels(record.code).inc()
    if record.input_tokens:
        metrics.input_tokens.labels(record.model).inc(record.input_tokens)
    if record.status == 200:
        metrics.duration.labels(record.model).observe(time.monotonic() - record.started_s)


def _log(record: Record, route: str) -> None:
    """Refusals are only counted: under overload there would be a line for each."""
    has_failed = record.status >= 500 and not record.is_refused
    if log.isEnabledFor(level := logging.WARNING if has_failed else logging.DEBUG):
        fields = record.about(
            route=route,
            model=record.model,
            status=record.status,
            code=record.code,
            input_tokens=record.input_tokens,
            output_tokens=record.output_tokens,
            first_token_s="" if record.first_token_s is None else round(record.first_token_s, 4),
            duration_s=round(time.monotonic() - record.started_s, 4),
        )
        log.log(level, "a request failed" if has_failed else "a request ended", extra=fields)


def _export(record: Record, route: str, traces: Traces, root: trace.Span) -> None:
    assert record.timeline
    attributes: dict[str, str | int | float | None] = {
        "http.route": route,
        "http.response.status_code": record.status,
        "error.type": record.code,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": record.input_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "triptych.request_id": record.id,
        "triptych.first_token_s": record.first_token_s,
        "triptych.dropped_spans": record.timeline.dropped,
    }
    root.set_attributes({name: value for name, value in attributes.items() if value})
    if record.status >= 500:
        root.set_status(trace.StatusCode.ERROR)
    root.end()
    traces.add(root, record.timeline)
