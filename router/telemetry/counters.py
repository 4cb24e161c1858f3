"""The two metrics that every token touches. prometheus_client's own take locks, and a tenth of a token's time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from common.telemetry.families import SECONDS


@dataclass(slots=True)
class TokenCounter:
    tokens: int = 0
    gaps_s: float = 0
    gaps: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    """By the first of `SECONDS` that each is within."""


class TokenCounters(Collector):
    def __init__(self) -> None:
        self.by_model_and_priority = defaultdict[tuple[str, str], TokenCounter](TokenCounter)

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily("triptych_output_tokens", "Tokens that were generated.", labels=["model"])
        documentation = "Between two tokens' arrivals, across failovers too."
        gaps = HistogramMetricFamily(
            "triptych_time_between_tokens_seconds", documentation, labels=["model", "priority"]
        )
        bounds, by_model = [*map(floatToGoString, SECONDS), "+Inf"], defaultdict[str, int](int)
        for labels, counter in self.by_model_and_priority.items():
            by_model[labels[0]] += counter.tokens
            gaps.add_metric(labels, list(zip(bounds, accumulate(counter.gaps), strict=True)), counter.gaps_s)
        for model, count in by_model.items():
            tokens.add_metric([model], count)
        yield from (tokens, gaps)
