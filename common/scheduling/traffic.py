"""A model's traffic as a few classes of similar requests, and the latency targets that they are held to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

ATTAINMENT = 0.9
"""A rate is sustained if this share of all requests is on target, and also of those with media."""

ClassKey = tuple[bool, int, int]
"""Whether there is media, and the sizes of the encoder's and of prefill's work."""


@dataclass(frozen=True)
class Targets:
    ttft_s: float = 1.0
    media_ttft_s: float = 20.0
    gap_s: float = 0.25
    """For every gap between two tokens."""

    def first_token_s(self, has_media: bool) -> float:
        return self.media_ttft_s if has_media else self.ttft_s

    def are_met(self, ttft_s: float, worst_gap_s: float, has_media: bool) -> bool:
        return ttft_s <= self.first_token_s(has_media) and worst_gap_s <= self.gap_s


@dataclass(frozen=True)
class RequestClass:
    """The sizes are means. `rows`, `pieces` and `new_tokens` leave out what is cached."""

    rate: float
    """Requests in a second."""
    has_media: bool
    rows: float
    pieces: float
    new_tokens: float
    prompt_tokens: float
    output_tokens: float

    @property
    def key(self) -> ClassKey:
        """The requests of a class differ in their work by less than a factor of four."""
        return (
            self.has_media,
            (round(self.rows).bit_length() + 1) // 2,
            max(3, round(self.new_tokens).bit_length() // 2),
        )


Traffic = list[RequestClass]

_SIZES = "rows", "pieces", "new_tokens", "prompt_tokens", "output_tokens"


@dataclass(frozen=True)
class Recent:
    """The requests of several minutes."""

    counts: Traffic = field(default_factory=list)
    """A class's rate is a count."""
    first_ago_s: float = 0
    last_ago_s: float = 0

    @classmethod
    def pooled(cls, parts: Iterable["Recent"]) -> "Recent":
        busy = [part for part in parts if part.counts]
        first_ago_s = max((part.first_ago_s for part in busy), default=0)
        last_ago_s = min((part.last_ago_s for part in busy), default=0)
        return cls(merged(each for part in busy for each in part.counts), first_ago_s, last_ago_s)

    @property
    def span_s(self) -> float:
        return self.first_ago_s - self.last_ago_s

    @property
    def traffic(self) -> Traffic:
        return merged(self.counts, 1 / self.span_s) if self.span_s > 0 else []


def merged(
    classes: Iterable[RequestClass], scale: float = 1, key_of: Callable[[RequestClass], ClassKey] = attrgetter("key")
) -> Traffic:
    """With their rates multiplied by `scale`."""
    alike: dict[ClassKey, Traffic] = {}
    for each in classes:
        if each.rate > 0:
            alike.setdefault(key_of(each), []).append(each)
    traffic = []
    for key, members in sorted(alike.items()):
        rate = total_rate(members)
        sizes = (sum(each.rate * getattr(each, name) for each in members) / rate for name in _SIZES)
        traffic.append(RequestClass(scale * rate, key[0], *sizes))
    return traffic


def total_rate(traffic: Iterable[RequestClass]) -> float:
    return sum(each.rate for each in traffic)
