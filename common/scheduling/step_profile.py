"""How long a node's steps take, by their size: rows on an encoder, and tokens on a language node."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import partial

from common.scheduling.step_cost import CostMeter

StepProfile = list[tuple[float, float]]
"""Size and seconds, by size."""

CALIBRATED_PROMPT_TOKENS = 64
"""A short prompt beside streams."""

_PREFILL_BUDGET_S = 0.05  # how long prompt tokens may make a step that streams wait for
_LEAST_PROMPT_TOKENS = 32  # even if they take longer, or on a slow device a prompt would hardly advance
_CHOICES_BUDGET_S = 0.1  # how long one request's choices may make a step
_LEAST_CHOICES = 8  # a step of so few is bound by reading the weights, and hardly longer than a step of one
_SMOOTHING = 0.1
_BEST_DRIFT = 1.02  # so that one lucky step is forgotten
_MOST_DRIFT = 1.5  # so that a long busy spell is too


@dataclass
class _Bucket:
    size: float
    recent_s: float  # per unit of size, like `best_s`
    best_s: float
    record_s: float


class StepProfiler:
    def __init__(self) -> None:
        self._buckets: dict[int, _Bucket] = {}
        self.meter = CostMeter()

    def record(self, size: int, elapsed_s: float, ceded_s: float = 0, context: float = 0) -> None:
        """`ceded_s` is the part in which other nodes had the device, and `context` the mean length of its streams."""
        self.meter.record(size, elapsed_s - ceded_s, context)
        unit_s = elapsed_s / size
        bucket = self._buckets.setdefault(size.bit_length(), _Bucket(size, unit_s, unit_s, unit_s))
        bucket.size += _SMOOTHING * (size - bucket.size)
        bucket.recent_s += _SMOOTHING * (unit_s - bucket.recent_s)
        bucket.record_s = min(unit_s, bucket.record_s)
        bucket.best_s = min(unit_s, _BEST_DRIFT * bucket.best_s, _MOST_DRIFT * bucket.record_s)

    def reset_to_best(self) -> None:
        """Forget a busy spell. Else its slow steps could have all work refused, and never be measured again."""
        for bucket in self._buckets.values():
            bucket.recent_s = bucket.best_s

    @property
    def profile(self) -> StepProfile:
        return sorted((bucket.size, bucket.size * bucket.recent_s) for bucket in self._buckets.values())


def seconds(profile: StepProfile, size: float) -> float:
    """Interpolated between the measured sizes, and in proportion beyond them. 0 if nothing was measured."""
    if not profile or not size:
        return 0.0
    index = bisect_left(profile, (size,))
    if index == len(profile):
        return profile[-1][1] * size / profile[-1][0]
    if index == 0:
        return profile[0][1]
    (low, low_s), (high, high_s) = profile[index - 1 : index + 1]
    return low_s + (high_s - low_s) * (size - low) / (high - low)


def prefill_budget_tokens(prompt_profile: StepProfile, share: float = 1) -> int:
    """How many prompt tokens a node with that share of its cores may add to a step that streams are waiting for."""
    size, step_s = prompt_profile[-1] if prompt_profile else (0, 0)
    tokens = max(_LEAST_PROMPT_TOKENS, _PREFILL_BUDGET_S * size / step_s if step_s else 0)
    return max(1, int(share * tokens))


def concurrent_choices(profile: StepProfile, wanted: int) -> int:
    """How many of one request's choices a node may decode at once. Every other stream there waits for each step."""
    fitting = bisect_right(range(1, wanted + 1), _CHOICES_BUDGET_S, key=partial(seconds, profile))
    return min(wanted, max(_LEAST_CHOICES, fitting))
