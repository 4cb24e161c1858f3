"""Turns a traffic file into classes of requests. The cluster is sent samples of its media, to learn their work."""

import secrets
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import NamedTuple

from PIL import Image

from common.rpc.protocol import Role
from common.scheduling.traffic import RequestClass, Traffic, merged
from triptych.bench.client import content_part
from triptych.bench.inputs import Inputs
from triptych.bench.trace import HASHED_TOKENS, TracedRequest
from triptych.terminal.remote import Remote

_SAMPLES = 4  # of each kind of media. Other sizes count as the nearest of these.
_NOISE_SIZE = 256, 192


class _Work(NamedTuple):
    pieces: int = 0
    rows: int = 0


def traffic_of(trace: list[TracedRequest], remote: Remote, model: str, say: Callable[[str], None]) -> Traffic:
    """At one request a second. Each prefix is computed once, and all media is new."""
    inputs = Inputs(secrets.randbits(32), [Image.effect_noise(_NOISE_SIZE, 64).convert("RGB")])
    images, videos = {0.0: _Work()}, {0.0: _Work()}
    sizes = {float(each.image_size[0] * each.image_size[1]): each.image_size for each in trace if each.images}
    for pixels in _spread(sizes):
        say("Sending a sample image of {}x{}".format(*sizes[pixels]))
        images[pixels] = _measure(remote, model, inputs.photo(sizes[pixels]))
    for duration_s in _spread(each.video_s for each in trace if each.video_s):
        say(f"Sending a sample video of {duration_s:g} s")
        videos[duration_s] = _measure(remote, model, inputs.video(duration_s))
    classes, seen = [], set[int | str]()
    for each in trace:
        image = _nearest(images, each.image_size[0] * each.image_size[1] if each.images else 0)
        video = _nearest(videos, each.video_s)
        rows, pieces = each.images * image.rows + video.rows, each.images * image.pieces + video.pieces
        cached = min(each.input_length, HASHED_TOKENS * len(list(takewhile(seen.__contains__, each.hash_ids))))
        seen.update(each.hash_ids)
        tokens = max(1, each.input_length + rows)
        classes.append(
            RequestClass(1, each.has_media, rows, pieces, max(1, tokens - cached), tokens, each.output_length)
        )
    return merged(classes, 1 / len(trace))


def _spread(sizes: Iterable[float]) -> list[float]:
    distinct = sorted(set(sizes))
    places = (round(number * (len(distinct) - 1) / (_SAMPLES - 1)) for number in range(_SAMPLES))
    return sorted({distinct[place] for place in places}) if distinct else []


def _nearest(samples: dict[float, _Work], size: float) -> _Work:
    return samples[min(filter(None, samples), key=lambda sampled: abs(sampled - size)) if size else 0]


def _measure(remote: Remote, model: str, url: str) -> _Work:
    messages = [{"role": "user", "content": [content_part(url), content_part("What is this?")]}]
    body = {"model": model, "messages": messages, "max_tokens": 1, "return_timeline": True}
    with remote.request("POST", "/v1/chat/completions", json=body) as response:
        response.read()
        facts = [span["facts"] for span in response.json()["timeline"] if span["role"] == Role.ENCODE]
    return _Work(*(sum(each.get(name, 0) for each in facts) for name in _Work._fields))
