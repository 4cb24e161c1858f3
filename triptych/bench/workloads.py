"""The workloads. Each returns its figures by name."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import median

from common.scheduling.traffic import Targets
from triptych.bench import urgency
from triptych.bench.client import Client, Timing
from triptych.bench.flood import flood
from triptych.bench.goodput import CHAT_TOKENS, PHOTO_TOKENS
from triptych.bench.inputs import Inputs

_PHOTOS = 3
_CLIP_S = 4
_CHANGES = 5
_TURNS, _DOCUMENT_WORDS, _ANSWER_TOKENS = 5, 600, 64
_STREAMS = 16
_DECODE_TOKENS = 128
_MIXED_CHATS, _CHAT_PERIOD_S = 24, 2.5
_PHOTO_PERIOD_S = 20.0

Figures = dict[str, float]


async def warm_up(client: Client, inputs: Inputs, with_images: bool) -> None:
    await client.stream([inputs.chat()], 8)
    await asyncio.gather(*(client.stream([inputs.chat()], 8) for _ in range(_STREAMS)))
    if with_images:
        photo = inputs.photo()
        for _ in range(2):
            await client.stream([photo, inputs.question()], 8)


async def _images(client: Client, inputs: Inputs) -> Figures:
    photos = [inputs.photo() for _ in range(_PHOTOS)]
    cold = [await client.stream([photo, inputs.question()], PHOTO_TOKENS) for photo in photos]
    seen = [await client.stream([inputs.question(), photo], PHOTO_TOKENS) for photo in photos]
    follow_up = [await client.stream([photo, inputs.question()], PHOTO_TOKENS) for photo in photos]
    return {
        "cold_image_ttft_s": median(timing.ttft_s for timing in cold),
        "seen_image_ttft_s": median(timing.ttft_s for timing in seen),
        "follow_up_ttft_s": median(timing.ttft_s for timing in follow_up),
        "photo_prompt_tokens": median(timing.prompt_tokens for timing in cold),
    }


async def _video(client: Client, inputs: Inputs) -> Figures:
    clips = [inputs.video(_CLIP_S) for _ in range(_PHOTOS)]
    cold = [await client.stream([clip, inputs.question()], PHOTO_TOKENS) for clip in clips]
    follow_up = [await client.stream([clip, inputs.question()], PHOTO_TOKENS) for clip in clips]
    return {
        "cold_video_ttft_s": median(timing.ttft_s for timing in cold),
        "video_follow_up_ttft_s": median(timing.ttft_s for timing in follow_up),
        "video_prompt_tokens": median(timing.prompt_tokens for timing in cold),
    }


async def _screenshot(client: Client, inputs: Inputs) -> Figures:
    question = inputs.question()
    timings = [await client.stream([screen, question], PHOTO_TOKENS) for screen in inputs.screenshots(1 + _CHANGES)]
    return {"changed_screenshot_ttft_s": median(timing.ttft_s for timing in timings[1:])}


async def _turns(client: Client, inputs: Inputs) -> Figures:
    ttfts_s = []
    for opening in ([inputs.chat(_DOCUMENT_WORDS)], [inputs.photo(), inputs.question()]):
        earlier: list[list[str]] = []
        for parts in (opening, *([inputs.question()] for _ in range(_TURNS - 1))):
            timing = await client.stream(parts, _ANSWER_TOKENS, earlier=earlier)
            ttfts_s += [timing.ttft_s] if earlier else []
            earlier += [parts, [timing.text]]
    return {"later_turn_ttft_s": median(ttfts_s)}


async def _decode(client: Client, inputs: Inputs) -> Figures:
    figures = {}
    for streams in (1, _STREAMS):
        timings = await asyncio.gather(*(client.stream([inputs.chat()], _DECODE_TOKENS) for _ in range(streams)))
        elapsed_s = max(timing.ended_s for timing in timings) - min(timing.sent_s for timing in timings)
        figures[f"decode_{streams}_tokens_per_s"] = sum(timing.output_tokens for timing in timings) / elapsed_s
    return figures | {"chat_prompt_tokens": median(timing.prompt_tokens for timing in timings)}


async def _mixed(client: Client, inputs: Inputs) -> Figures:
    async def after(delay_s: float, parts: list[str], max_tokens: int) -> Timing:
        await asyncio.sleep(delay_s)
        return await client.stream(parts, max_tokens)

    chat_sends = [after(i * _CHAT_PERIOD_S, [inputs.chat()], CHAT_TOKENS) for i in range(_MIXED_CHATS)]
    photo_sends = [
        after(i * _PHOTO_PERIOD_S, [inputs.photo(), inputs.question()], PHOTO_TOKENS) for i in range(_PHOTOS)
    ]
    chats, photos = await asyncio.gather(asyncio.gather(*chat_sends), asyncio.gather(*photo_sends))
    good = [Targets().are_met(t.ttft_s, t.worst_gap_s, kind is photos) for kind in (chats, photos) for t in kind]
    return {
        "mixed_worst_chat_ttft_s": max(timing.ttft_s for timing in chats),
        "mixed_worst_chat_gap_s": max(timing.worst_gap_s for timing in chats),
        "mixed_photo_ttft_s": median(timing.ttft_s for timing in photos),
        "mixed_worst_photo_ttft_s": max(timing.ttft_s for timing in photos),
        "mixed_goodput": sum(good) / len(good),
    }


@dataclass(frozen=True)
class Workload:
    run: Callable[[Client, Inputs], Awaitable[Figures]]
    has_images: bool


WORKLOADS = {
    "images": Workload(_images, has_images=True),
    "video": Workload(_video, has_images=True),
    "screenshot": Workload(_screenshot, has_images=True),
    "turns": Workload(_turns, has_images=True),
    "decode": Workload(_decode, has_images=False),
    "mixed": Workload(_mixed, has_images=True),
    "priority": Workload(urgency.priority, has_images=True),
    "deadline": Workload(urgency.deadline, has_images=True),
    "flood": Workload(flood, has_images=True),
}
