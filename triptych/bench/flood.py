"""The workload that sends a backlog of Background photos, to see what it does to everybody else."""

import asyncio
import gc
import math
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import cycle, islice
from statistics import mean, median

import httpx

from triptych.bench.client import Client, OverloadedError
from triptych.bench.goodput import PHOTO_TOKENS
from triptych.bench.inputs import Inputs

_TIMES_THE_POOLS = 10
_USUAL_PHOTOS, _MOST_PHOTOS = 200, 5000  # the first is for a server that does not tell its pools' size
_PHOTOS_PER_S, _SETTLING_S = 50, 10
_STREAM_TOKENS, _PROBE_TOKENS = 256, 4
_CHAT_PROBES, _PHOTO_PROBES = 20, 3
_PRIORITIES = "interactive", "normal"


async def flood(client: Client, inputs: Inputs) -> dict[str, float]:
    def photo() -> list[str]:
        return [inputs.photo(), inputs.question()]

    async def chat_ttfts_s() -> list[float]:
        ttfts_s = []
        for priority in islice(cycle(_PRIORITIES), _CHAT_PROBES):
            await asyncio.sleep(inputs.random.uniform(0.2, 0.8))
            ttfts_s.append((await client.stream([inputs.chat()], _PROBE_TOKENS, priority)).ttft_s)
        return ttfts_s

    photo_tokens = (await client.stream(photo(), 1)).prompt_tokens
    idle_s, steps_s = await chat_ttfts_s(), await client.longest_steps_s()
    backlog = [photo() for _ in range(await _backlog_size(client, photo_tokens))]
    gaps_s: list[float] = []
    sent: list[asyncio.Task[bool]] = []
    tls = httpx.create_ssl_context()
    gc.disable()  # with so many requests open, its pauses would look like the server's
    try:
        async with _streaming(client, inputs, gaps_s):
            for parts in backlog:
                await asyncio.sleep(1 / _PHOTOS_PER_S)
                sent.append(asyncio.create_task(_is_admitted(client, tls, parts, "background")))
            await asyncio.sleep(_SETTLING_S)
        flooded_s, urgent = await chat_ttfts_s(), [photo() for _ in range(_PHOTO_PROBES)]
        async with _streaming(client, inputs, gaps_s):
            admitted = await asyncio.gather(*(_is_admitted(client, tls, parts, "interactive") for parts in urgent))
        refused = sum(task.done() and not task.result() for task in sent)
    finally:
        gc.enable()
        for task in sent:
            task.cancel()
        await asyncio.gather(*sent, return_exceptions=True)
    return {
        "flood_photos": len(backlog),
        "flood_refused": refused / len(backlog),
        "flood_worst_gap_s": max(gaps_s),
        "flood_idle_chat_ttft_s": median(idle_s),
        "flood_chat_ttft_s": median(flooded_s),
        "flood_worst_chat_ttft_s": max(flooded_s),
        "flood_photos_admitted": mean(admitted),
    } | ({"flood_step_s": steps_s["prefill"]} if "prefill" in steps_s else {})


async def _backlog_size(client: Client, photo_tokens: int) -> int:
    """By the KV pools of the role that has most."""
    tokens: dict[str, int] = {}
    for node in await client.nodes():
        tokens[node["role"]] = tokens.get(node["role"], 0) + node.get("kv_tokens", 0)
    if not any(tokens.values()):
        return _USUAL_PHOTOS
    return min(_MOST_PHOTOS, math.ceil(_TIMES_THE_POOLS * max(tokens.values()) / photo_tokens))


async def _is_admitted(client: Client, tls: ssl.SSLContext, parts: list[str], priority: str) -> bool:
    """Each has its own HTTP client, because a pool with thousands of connections would slow the measurement down."""
    shared = client.http
    async with httpx.AsyncClient(base_url=shared.base_url, headers=shared.headers, timeout=None, verify=tls) as http:
        try:
            await replace(client, http=http).stream(parts, PHOTO_TOKENS, priority)
        except OverloadedError:
            return False
    return True


@asynccontextmanager
async def _streaming(client: Client, inputs: Inputs, gaps_s: list[float]) -> AsyncIterator[None]:
    """Keeps a stream of each priority going."""

    async def keep_streaming(priority: str) -> None:
        while not is_over.is_set():
            gaps_s.append((await client.stream([inputs.chat()], _STREAM_TOKENS, priority)).worst_gap_s)

    is_over = asyncio.Event()
    streams = asyncio.gather(*map(keep_streaming, _PRIORITIES))
    try:
        yield
    finally:
        is_over.set()
        await streams
