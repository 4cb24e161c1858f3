"""Exports each request's timeline as an OpenTelemetry trace.

The router exports for the nodes too. So they need no way to the collector, and a killed one loses no span.
"""

import os
import time
from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from common.rpc.protocol import Role
from router.telemetry.timeline import MAX_SPANS, Timeline

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_QUEUED_SPANS = 8 * MAX_SPANS  # beyond that, while the collector is away, the oldest are dropped


class Traces:
    """Without an endpoint its spans record nothing, and only carry the client's trace id to the log."""

    def __init__(self, endpoint: str | None) -> None:
        self._tracers: dict[str, trace.Tracer] = {"router": trace.NoOpTracer()}
        self._processor: BatchSpanProcessor | None = None
        if not endpoint and not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
            return
        exporter = OTLPSpanExporter(endpoint and f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces")
        self._processor = BatchSpanProcessor(exporter, max_queue_size=_QUEUED_SPANS)
        service = os.environ.get("OTEL_SERVICE_NAME", "triptych")
        for role in ("router", *Role):
            resource = Resource.create({"service.name": f"{service}-{role}", "service.version": version("triptych")})
            provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            provider.add_span_processor(self._processor)
            self._tracers[role] = provider.get_tracer("triptych")

    def begin(self, name: str, headers: Mapping[str, str]) -> trace.Span:
        parent = TraceContextTextMapPropagator().extract(headers) if "traceparent" in headers else Context()
        if not self._processor:
            return trace.get_current_span(parent)
        return self._tracers["router"].start_span(name, parent, trace.SpanKind.SERVER)

    def add(self, root: trace.Span, timeline: Timeline) -> None:
        epoch_ns = time.time_ns() - time.monotonic_ns()
        made: dict[int, trace.Span] = {}
        for span in timeline.spans():
            facts = span.facts | ({"node": span.node} if span.node else {})
            made[id(span)] = child = self._tracers[span.role].start_span(
                span.name,
                trace.set_span_in_context(made.get(id(span.parent), root) if span.parent else root),
                attributes={f"triptych.{name}": value for name, value in facts.items()},
                start_time=epoch_ns + int(span.start_s * 1e9),
            )
            if "interrupted" in facts:
                child.set_status(trace.StatusCode.ERROR, str(facts["interrupted"]))
            child.end(epoch_ns + int(span.end_s * 1e9))

    def flush(self) -> None:
        """Blocks, for long if the collector is away."""
        if self._processor:
            self._processor.force_flush()
