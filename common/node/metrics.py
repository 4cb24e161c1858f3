"""A node's metrics. What its status already counts is read from there, when somebody asks."""

import time
from collections.abc import Iterator

from prometheus_client import Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from common.rpc.protocol import Role, Stage, Status
from common.rpc.rooms import WITHOUT_RDMA
from common.telemetry.families import SECONDS, MetricFamily, build_info, snapshot

_ENCODING = {
    "pieces_encoded": ("encoded_pieces", "Pieces that the tower ran on."),
    "cache_hits": ("embedding_cache_hit_pieces", "Pieces that were answered from the cache."),
}
_LANGUAGE = {
    "tokens_computed": ("computed_tokens", "Tokens that the language model ran on."),
    "tokens_cached": ("prefix_cache_hit_tokens", "Prompt tokens found in the cache."),
    "preemptions": ("preemptions", "Requests that gave their memory to others, to be resumed."),
}
_DECODING = {
    "local_prefills": ("local_prefills", "Prompts that a decode node computed itself."),
    "tokens_not_pulled": ("handoff_skipped_tokens", "Tokens whose KV was cached here, and so not sent."),
    "drafts": ("draft_tokens", "Tokens that speculative decoding proposed."),
    "drafts_accepted": ("accepted_draft_tokens", "Those of them that the model accepted."),
}
_COUNTERS = {
    Role.ENCODE: _ENCODING,
    Role.PREFILL: _LANGUAGE,
    Role.DECODE: _DECODING | _LANGUAGE,
    Role.WORKER: _DECODING | _LANGUAGE,
}


class NodeMetrics:
    def __init__(self) -> None:
        def timer(name: str, documentation: str, *labels: str) -> Histogram:
            return Histogram(f"triptych_{name}_seconds", documentation, labels, registry=None, buckets=SECONDS)

        self.step_began_s: float | None = None
        self.queue = timer("queue", "From a request's arrival on a node to its first step there.")
        self.work = timer("work", "The steps that a request took part in on a node, together.")
        self.step = timer("step", "One step of a node's model.")
        self.transfer = timer("transfer", "From sending a room's last part to its acknowledgement.", "transport")
        self.transfer_bytes = Counter(
            "triptych_transfer_bytes", "Embeddings or KV that this node handed over.", ["transport"], registry=None
        )

    @property
    def step_age_s(self) -> float:
        return 0 if self.step_began_s is None else time.monotonic() - self.step_began_s

    def families(self, status: Status) -> list[MetricFamily]:
        age = GaugeMetricFamily("triptych_step_age_seconds", "How long the present step has run.", self.step_age_s)
        timed = self.queue, self.work, self.step, self.transfer, self.transfer_bytes
        collected = [metric for each in (*timed, ProcessCollector(registry=None)) for metric in each.collect()]
        return snapshot([*_of_status(status), age, build_info(), *collected])


def _of_status(status: Status) -> Iterator[Metric]:
    load = status.load
    yield GaugeMetricFamily("triptych_running", "Requests in progress, or an encoder's pieces.", load.running)
    yield GaugeMetricFamily("triptych_waiting", "Requests in the queue, or an encoder's pieces.", load.waiting)
    yield GaugeMetricFamily("triptych_rooms", "Open transfers.", load.rooms)
    fallbacks = GaugeMetricFamily("triptych_fallbacks", "Where auto settled for less.", labels=["kind"])
    without_rdma = sum(each.startswith(WITHOUT_RDMA) for each in status.fallbacks)
    fallbacks.add_metric(["no_rdma"], without_rdma)
    fallbacks.add_metric(["other"], len(status.fallbacks) - without_rdma)
    yield fallbacks
    if status.role.can_do(Stage.ENCODE):
        rows = sum(status.stats.backlog)
        yield GaugeMetricFamily(
            "triptych_queued_embedding_rows", "Rows of embeddings that are yet to be encoded.", rows
        )
    if status.role.can_do(Stage.PREFILL):
        tokens = sum(status.stats.prompt_backlog)
        yield GaugeMetricFamily("triptych_queued_prefill_tokens", "Prompt tokens that await only this node.", tokens)
    if load.kv_blocks_total:
        share = load.kv_blocks_used / load.kv_blocks_total
        yield GaugeMetricFamily("triptych_kv_usage_ratio", "The share of the KV pool that requests hold.", share)
    for counter, (name, documentation) in _COUNTERS[status.role].items():
        yield CounterMetricFamily(f"triptych_{name}", documentation, status.counters.get(counter, 0))
