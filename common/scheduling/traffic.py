"""A model's traffic as a few classes of similar requests, and the latency targets that they are held to."""

from collections.abc import Iterable
from dataclasses import dataclass

ATTAINMENT = 0.9
"""A rate is sustained if this share of all requests is on target, and also of those with media."""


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
    def key(self) -> tuple[bool, int, int]:
        """The requests of a class differ in their work by less than a factor of four."""
        return (
            self.has_media,
            (round(self.rows).bit_length() + 1) // 2,
            max(3, round(self.new_tokens).bit_length() // 2),
        )


Traffic = list[RequestClass]

_SIZES = "rows", "pieces", "new_tokens", "prompt_tokens", "output_tokens"


def merged(classes: Iterable[RequestClass], scale: float = 1) -> Traffic:
    """With their rates multiplied by `scale`."""
    alike: dict[tuple[bool, int, int], Traffic] = {}
    for each in classes:
        if each.rate > 0:
            alike.setdefault(each.key, []).append(each)
    traffic = []
    for key, members in sorted(alike.items()):
        rate = total_rate(members)
        sizes = (sum(each.rate * getattr(each, name) for each in members) / rate for name in _SIZES)
        traffic.append(RequestClass(scale * rate, key[0], *sizes))
    return traffic


def total_rate(traffic: Iterable[RequestClass]) -> float:
    return sum(each.rate for each in traffic)
