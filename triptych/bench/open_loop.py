"""Sends requests at their times, whether or not the earlier ones are done."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import httpx

from common.scheduling.traffic import Targets
from triptych.bench.client import Client, Timing
from triptych.bench.inputs import BenchError, Inputs
from triptych.bench.trace import HASHED_TOKENS, TracedRequest

log = logging.getLogger(__name__)

_LATE_S = 0.5
_PATIENCE_S = 60  # after the last request's target for its first token
_LEAD_S = 1  # for making a request's media
_TEMPLATE_TOKENS = 8


@dataclass(frozen=True)
class Send:
    at_s: float
    parts: Callable[[], list[str]]
    max_tokens: int
    has_media: bool


@dataclass(frozen=True)
class Outcome:
    has_media: bool
    is_good: bool = False
    timing: Timing | None = None
    error: str = ""
    """A request with neither of these was given up as too late."""


async def offer(client: Client, sends: list[Send], targets: Targets) -> list[Outcome]:
    async def one(send: Send) -> Outcome:
        await asyncio.sleep(start_s + send.at_s - _LEAD_S - loop.time())
        parts = await asyncio.to_thread(send.parts)
        await asyncio.sleep(start_s + send.at_s - loop.time())
        delays_s.append(loop.time() - start_s - send.at_s)
        try:
            async with asyncio.timeout_at(end_s + send.max_tokens * targets.gap_s):
                timing = await client.stream(parts, send.max_tokens)
        except (BenchError, httpx.HTTPError) as error:  # overload may break a request in any way
            return Outcome(send.has_media, error=repr(error))
        except TimeoutError:
            return Outcome(send.has_media)
        return Outcome(send.has_media, targets.are_met(timing.ttft_s, timing.worst_gap_s, send.has_media), timing)

    loop = asyncio.get_running_loop()
    start_s = loop.time() + _LEAD_S
    end_s = start_s + max(send.at_s for send in sends) + targets.media_ttft_s + _PATIENCE_S
    delays_s: list[float] = []
    outcomes = await asyncio.gather(*map(one, sends))
    if late := sum(delay_s > _LATE_S for delay_s in delays_s):
        message = "warning: this client sent %d of %d requests late, by up to %.1f s, so the load was not as asked"
        log.warning(message, late, len(sends), max(delays_s))
    return outcomes


def traced_send(request: TracedRequest, at_s: float, inputs: Inputs, salt: float) -> Send:
    """Only requests with the same `salt` share prefixes."""
    parts = partial(_parts, request, inputs.branch(inputs.random.random()), salt)
    return Send(at_s, parts, request.output_length, request.has_media)


def _parts(request: TracedRequest, inputs: Inputs, salt: float) -> list[str]:
    """A word is about a token. Media is always new."""
    count = max(1, request.input_length - _TEMPLATE_TOKENS)
    words = [word for id_ in request.hash_ids for word in inputs.branch(f"{salt} {id_}").words(HASHED_TOKENS)]
    words = words[:count] + inputs.words(max(0, count - len(words)))
    media = [inputs.photo(request.image_size) for _ in range(request.images)]
    return [" ".join(words), *media, *([inputs.video(request.video_s)] if request.video_s else [])]
