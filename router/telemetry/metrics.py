"""The router's own metrics. No label takes its value from a client: models are those that are served."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from common.rpc.protocol import Role
from common.telemetry.families import SECONDS
from router.telemetry.counters import TokenCounters

REFUSAL_CODES = (
    *("overloaded", "no_nodes", "draining"),
    *("rate_limit_exceeded", "deadline_unmeetable", "invalid_api_key", "permission_denied"),
)

registry = CollectorRegistry()
ProcessCollector(registry=registry)


def _counter(name: str, documentation: str, *labels: str) -> Counter:
    return Counter(f"triptych_{name}", documentation, labels, registry=registry)


def _timer(name: str, documentation: str, *labels: str) -> Histogram:
    return Histogram(f"triptych_{name}_seconds", documentation, labels, registry=registry, buckets=SECONDS)


in_progress = Gauge("triptych_requests_in_progress", "Requests to models.", registry=registry)
requests = _counter("requests", "Requests that ended. 499 is a client that left.", "model", "status")
refusals = _counter("refusals", "Requests that were turned away.", "reason")
failovers = _counter(
    "failovers", "Resumptions: by the lost node's role, or after a drain, a failed transfer or a failed step.", "cause"
)
input_tokens = _counter("input_tokens", "Tokens of the prompts that were answered.", "model")
media_items = _counter("media_items", "Media files, by whether the router had them cut already.", "cache")
duration = _timer("request_duration", "From a successful request's first byte to its last.", "model")
intake = _timer("intake", "Fetching and cutting a request's media, and tokenizing it.", "model", "input")
first_token = _timer(
    "time_to_first_token", "From a request's first byte to its first token.", "model", "input", "priority"
)
registry.register(token_counters := TokenCounters())

# Prometheus sees no increase in a series that begins at 1.
for _counted, _values in (
    (refusals, REFUSAL_CODES),
    (failovers, (*Role, "transfer", "step", "drain")),
    (media_items, ("hit", "miss")),
):
    for _value in _values:
        _counted.labels(_value)


def expect_requests(model: str) -> None:
    """For the same reason."""
    for status in (200, 400, 429, 499, 500, 503, 504):
        requests.labels(model, status)
