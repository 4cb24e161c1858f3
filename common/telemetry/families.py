"""Metrics in a form that one process can send to another, and that several can be exposed in together."""

from collections.abc import Iterable

import msgspec
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from common.release import release

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
"""Bounds of every histogram: from a GPU's step to a video on a CPU."""


class MetricFamily(msgspec.Struct, array_like=True):
    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]


def build_info() -> Metric:
    family = GaugeMetricFamily("triptych_build_info", "The release that this process runs.", labels=["version"])
    family.add_metric([release()], 1)
    return family


def snapshot(metrics: Iterable[Metric]) -> list[MetricFamily]:
    """Without the `_created` series, which Prometheus would store as gauges."""
    return [
        MetricFamily(m.name, m.documentation, m.type, [s[:3] for s in m.samples if not s.name.endswith("_created")])
        for m in metrics
    ]


def exposition(processes: Iterable[tuple[dict[str, str], list[MetricFamily]]]) -> bytes:
    """Each process comes with the labels that tell its series from those of the others."""
    merged: dict[str, Metric] = {}
    for labels, families in processes:
        for family in families:
            metric = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for name, own, value in family.samples:
                metric.add_sample(name, labels | own, value)
    return generate_latest(_Fixed(merged.values()))


class _Fixed(CollectorRegistry):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        super().__init__()
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics
