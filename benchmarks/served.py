"""What a client sees of the work that compute.py times in one process."""

import asyncio
from itertools import pairwise
from statistics import median

import httpx
from startup import MODEL

from triptych.bench.client import Client

TILES = 13
_STREAMS, _TOKENS = 16, 128


def served_seconds(url, inputs, silent_tokens):
    """A tile's time is what a new photo takes more than a seen one, for each tile. A prompt's is its TTFT."""

    async def gaps_s(client, streams):
        timings = await asyncio.gather(*(client.stream([inputs.chat()], _TOKENS) for _ in range(streams)))
        first_s, last_s = max(t.arrivals_s[0] for t in timings), min(t.arrivals_s[-1] for t in timings)
        return [b - a for t in timings for a, b in pairwise(t.arrivals_s) if first_s <= a and b <= last_s]

    async def measure():
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
            client, photo = Client(http, MODEL, silent_tokens), inputs.photo()
            cold_s, *seen_s = [(await client.stream([inputs.question(), photo], 1)).ttft_s for _ in range(3)]
            return {
                "one tile": [(cold_s - median(seen_s)) / TILES],
                "prefill, 874 tokens": seen_s,
                "prefill, 60 tokens": [(await client.stream([inputs.chat()], 1)).ttft_s for _ in range(5)],
                "decode, 1 stream": await gaps_s(client, 1),
                "decode, 16 streams": await gaps_s(client, _STREAMS),
            }

    return asyncio.run(measure())
