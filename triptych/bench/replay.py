"""The replay of a traffic file at its own times."""

import logging
from collections import Counter
from statistics import median

from common.scheduling.traffic import Targets
from triptych.bench.client import Client
from triptych.bench.inputs import BenchError, Inputs
from triptych.bench.open_loop import offer, traced_send
from triptych.bench.trace import TracedRequest, rate_of

log = logging.getLogger(__name__)


async def replay(client: Client, inputs: Inputs, trace: list[TracedRequest], targets: Targets) -> dict[str, float]:
    salt = inputs.random.random()
    sends = [traced_send(each, (each.timestamp - trace[0].timestamp) / 1000, inputs, salt) for each in trace]
    outcomes = await offer(client, sends, targets)
    timings, errors = [each.timing for each in outcomes if each.timing], [each.error for each in outcomes if each.error]
    if errors and not timings:
        raise BenchError(f"every request failed: {errors[0]}")
    if errors:
        log.warning("warning: %d requests failed, such as with: %s", len(errors), Counter(errors).most_common(1)[0][0])
    on_target = sum(each.is_good for each in outcomes) / len(outcomes)
    figures = {"replay_sent": len(outcomes), "replay_failed": len(errors), "replay_on_target": on_target}
    if media := [each.is_good for each in outcomes if each.has_media]:
        figures["replay_media_on_target"] = sum(media) / len(media)
    if rate := rate_of(trace):
        figures["replay_goodput"] = rate * on_target
    if timings:
        figures["replay_ttft_s"] = median(timing.ttft_s for timing in timings)
        figures["replay_gap_s"] = median(timing.worst_gap_s for timing in timings)
    return figures
