"""Limits per minute, and the forecast that deadlines rest on."""

import random
from contextlib import suppress

import pytest

from common.scheduling.step_profile import StepProfiler, seconds
from common.scheduling.tenant import DEFAULT_TENANT
from router.auth.limits import RateLimits, TokenCharge
from router.deadlines.forecast import LatencyModel, StageLoad
from router.deadlines.policy import Reservation, rejection_reason
from router.errors import RequestError


@pytest.mark.parametrize("seed", range(10))
def test_no_estimate_buys_more_than_the_limit(seed):
    rng, now_s, used = random.Random(seed), 0.0, 0
    limits = RateLimits(None, 1000, lambda: now_s)
    while now_s < 600:
        now_s += rng.random()
        with suppress(RequestError):
            charge = TokenCharge(limits, rng.choice([1, 50, 400]))
            charge.used_tokens = rng.randint(1, 200)
            used += charge.used_tokens
            charge.settle()
    assert 10_000 < used <= 11_000 + 220


def test_retry_after_is_when_the_request_passes_and_a_refusal_costs_nothing():
    now_s = 0.0
    limits = RateLimits(2, 600, lambda: now_s)
    TokenCharge(limits, 600)
    for _ in range(3):
        with pytest.raises(RequestError, match="600 tokens") as caught:
            TokenCharge(limits, 100)
    assert caught.value.retry_after_s == 10
    now_s += 10
    TokenCharge(limits, 100)
    now_s += 1
    with pytest.raises(RequestError, match="2 requests"):
        TokenCharge(limits, 1)


def test_a_pace_is_interpolated_and_recovers_from_a_busy_spell():
    profiler = StepProfiler()
    profiler.record(1, 0.01)
    profiler.record(9, 0.05)
    assert [seconds(profiler.profile, size) for size in (5, 18)] == pytest.approx([0.03, 0.1])
    for _ in range(1000):
        profiler.record(1, 0.1)
    assert seconds(profiler.profile, 1) > 0.05
    profiler.reset_to_best()
    assert seconds(profiler.profile, 1) == pytest.approx(0.015)


@pytest.mark.parametrize("seed", range(10))
def test_the_forecast_of_a_batch_equals_running_it_step_by_step(seed):
    rng, profile = random.Random(seed), [(1, 0.01), (16, 0.04)]
    remaining = [rng.randint(1, 100) for _ in range(rng.randint(1, 30))]
    ends_s = LatencyModel(StageLoad([], 0), StageLoad([], 0), StageLoad([profile], 0), 256).decode_s(remaining)
    for tokens in remaining:
        steps_s = [seconds(profile, sum(other > step for other in remaining)) for step in range(tokens)]
        assert ends_s[tokens] == pytest.approx(sum(steps_s))


@pytest.mark.parametrize(
    ("left_s", "prompt_tokens", "output_tokens", "is_refused"),
    [
        (20, 1000, 1000, False),
        (12, 1000, 1000, True),
        (11, 10, 2, False),  # tight, but hardly delayed
        (10.01, 10, 2, True),
        (12, 100_000, 1, True),  # a prompt so long that the other would have no hope afterwards
        (4, 1000, 1000, False),  # it has none anyway
    ],
)
def test_an_admitted_deadline_is_guarded_from_those_that_would_spoil_it(
    left_s, prompt_tokens, output_tokens, is_refused
):
    prefill, decode = StageLoad([[(1, 0.001), (1000, 1)]], 0), StageLoad([[(1, 0.01), (2, 0.012)]], 0)
    latency = LatencyModel(StageLoad([], 0), prefill, decode, 256, is_shared=True)
    ten_seconds = Reservation(DEFAULT_TENANT, left_s, 0, 10, 1001, produced=1)
    reason = rejection_reason(
        latency, [ten_seconds], [Reservation(DEFAULT_TENANT, 1000, 0, prompt_tokens, output_tokens)], 0
    )
    assert ("already started" in reason) if is_refused else reason is None
