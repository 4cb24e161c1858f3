"""The workloads that overload a server, to see whom it serves first and whom it refuses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from statistics import mean, median, quantiles
from time import perf_counter

from triptych.bench.client import Client, RefusedError, Timing
from triptych.bench.inputs import Inputs

_CHAT_PROBES, _PHOTO_PROBES, _PROBE_TOKENS = 40, 3, 4
_BACKGROUND_CHATS, _BACKGROUND_DOCUMENTS, _BACKGROUND_PHOTOS = 16, 2, 2
_DOCUMENT_WORDS = 1000
_RAMP_S = 5
_OVERLOAD, _OVERLOAD_S, _PHOTO_PERIOD_S, _MAX_CHATS = 3, 60, 15, 2000
_LENGTHS, _PHOTO_TOKENS = (32, 128), 32
_SLACK = 2, 8  # a deadline, in times the request's duration on an idle server


async def priority(client: Client, inputs: Inputs) -> dict[str, float]:
    def photo() -> list[str]:
        return [inputs.photo(), inputs.question()]

    async def probe(make: Callable[[], list[str]], count: int) -> list[float]:
        ttfts_s = []
        for _ in range(count):
            await asyncio.sleep(inputs.random.uniform(0.2, 0.8))
            ttfts_s.append((await client.stream(make(), _PROBE_TOKENS, "interactive")).ttft_s)
        return ttfts_s

    async def flood(make: Callable[[], list[str]], max_tokens: int) -> None:
        while True:
            finished.append(await client.stream(make(), max_tokens, "background"))

    finished: list[Timing] = []
    await client.stream([inputs.chat(_DOCUMENT_WORDS)], 1)  # so that prefill has timed a whole chunk
    idle_chats, idle_photos = await probe(lambda: [inputs.chat()], _CHAT_PROBES), await probe(photo, _PHOTO_PROBES)
    steps_s = await client.longest_steps_s()
    floods = [flood(lambda: [inputs.chat()], 128) for _ in range(_BACKGROUND_CHATS)]
    floods += [flood(lambda: [inputs.chat(_DOCUMENT_WORDS)], 16) for _ in range(_BACKGROUND_DOCUMENTS)]
    floods += [flood(photo, _PHOTO_TOKENS) for _ in range(_BACKGROUND_PHOTOS)]
    background = list(map(asyncio.create_task, floods))
    try:
        await asyncio.sleep(_RAMP_S)
        chats, photos = await probe(lambda: [inputs.chat()], _CHAT_PROBES), await probe(photo, _PHOTO_PROBES)
    finally:
        for task in background:
            task.cancel()
    for task in background:
        with suppress(asyncio.CancelledError):
            await task
    return {
        "priority_idle_chat_ttft_s": median(idle_chats),
        "priority_chat_ttft_s": median(chats),
        "priority_p95_chat_ttft_s": quantiles(chats, n=20, method="inclusive")[-1],
        "priority_worst_chat_ttft_s": max(chats),
        "priority_idle_photo_ttft_s": median(idle_photos),
        "priority_worst_photo_ttft_s": max(photos),
        "priority_background_finished": len(finished),
    } | {f"{role}_step_s": steps_s[role] for role in ("encode", "prefill") if role in steps_s}


async def deadline(client: Client, inputs: Inputs) -> dict[str, float]:
    async def is_met(delay_s: float, parts: list[str], max_tokens: int, deadline_s: float) -> bool | None:
        await asyncio.sleep(delay_s)
        with suppress(RefusedError):
            return (await client.stream(parts, max_tokens, deadline_s=deadline_s)).total_s <= deadline_s
        return None

    random, usual = inputs.random, sum(_LENGTHS) // 2
    chat_s = (await client.stream([inputs.chat()], usual)).total_s
    photo_s = (await client.stream([inputs.photo(), inputs.question()], _PHOTO_TOKENS)).total_s
    batch = await asyncio.gather(*(client.stream([inputs.chat()], usual) for _ in range(_BACKGROUND_CHATS)))
    rate = _OVERLOAD * len(batch) / max(timing.total_s for timing in batch)
    sends: list[Awaitable[bool | None]] = []
    at_s = 0.0
    while (at_s := at_s + random.expovariate(rate)) < _OVERLOAD_S and len(sends) < _MAX_CHATS:
        length = random.randint(*_LENGTHS)
        sends.append(is_met(at_s, [inputs.chat()], length, random.uniform(*_SLACK) * chat_s * length / usual))
    costs_s = [_OVERLOAD / rate] * len(sends)  # of the whole server's time
    for at_s in range(0, _OVERLOAD_S, _PHOTO_PERIOD_S):
        parts = [inputs.photo(), inputs.question()]
        sends.append(is_met(at_s, parts, _PHOTO_TOKENS, random.uniform(*_SLACK) * photo_s))
        costs_s.append(photo_s)
    started_s = perf_counter()
    outcomes = await asyncio.gather(*sends)
    useful_s = sum(cost_s for cost_s, outcome in zip(costs_s, outcomes, strict=True) if outcome)
    admitted = [outcome for outcome in outcomes if outcome is not None]
    return {
        "deadline_offered": len(outcomes),
        "deadline_refused": 1 - len(admitted) / len(outcomes),
        "deadline_met": mean(admitted or [0]),
        "deadline_goodput": useful_s / (perf_counter() - started_s),
    }
