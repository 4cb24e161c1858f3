"""What operators' tools see: parsed metrics, and an OpenTelemetry collector's HTTP port."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response):
        families = text_string_to_metric_families(response.raise_for_status().text)
        self.samples = [sample for family in families for sample in family.samples]
        assert len(self.series) == len(self.samples), "a series is there twice"

    @property
    def series(self):
        return {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}

    def total(self, name, **labels):
        return sum(s.value for s in self.samples if s.name == f"triptych_{name}" and labels.items() <= s.labels.items())


@contextmanager
def collector():
    """Yields its URL, and the list that spans arrive in."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for group in request.resource_spans:
                service = _attributes(group.resource)["service.name"]
                spans.extend([_span(span, service) for scope in group.scope_spans for span in scope.spans])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def _span(span, service):
    ids = {"trace": span.trace_id.hex(), "id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
    times = {"start_ns": span.start_time_unix_nano, "end_ns": span.end_time_unix_nano}
    has_failed = span.status.code == span.status.STATUS_CODE_ERROR
    return SimpleNamespace(
        name=span.name, service=service, has_failed=has_failed, facts=_attributes(span), **ids, **times
    )


def _attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}
