"""Turns a traffic file into classes of requests. The cluster is sent samples of its media, to learn their work."""

import math
import secrets
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from PIL import Image

from common.rpc.protocol import Role
from common.scheduling.traffic import ClassKey, RequestClass, Traffic, merged
from triptych.bench.client import content_part
from triptych.bench.inputs import BenchError, Inputs
from triptych.bench.trace import HASHED_TOKENS, TracedRequest
from triptych.terminal.remote import Remote

_QUANTILES = 0, 0.5, 0.9, 1  # of the sizes of each kind of media, which are sampled. The others are interpolated.
_NOISE_SIZE = 256, 192
_CLASSES_PER_DOUBLING = 2
_SHORT_TOKENS = 128  # prompts up to this are one class


class _Work(NamedTuple):
    pieces: float = 0
    rows: float = 0


def traffic_of(
    trace: list[TracedRequest], rate: float, remote: Remote, model: str, max_tokens: int, say: Callable[[str], None]
) -> Traffic:
    """Each prefix is computed once, and all media is new."""
    _check_context([each.input_length + each.output_length for each in trace], max_tokens)
    inputs = Inputs(secrets.randbits(32), [Image.effect_noise(_NOISE_SIZE, 64).convert("RGB")])
    images, videos = {0.0: _Work()}, {0.0: _Work()}
    sizes = {float(math.prod(each.image_size)): each.image_size for each in trace if each.images}
    for pixels in _spread(float(math.prod(each.image_size)) for each in trace if each.images):
        say("Sending a sample image of {}x{}".format(*sizes[pixels]))
        images[pixels] = _measure(remote, model, inputs.photo(sizes[pixels]))
    for duration_s in _spread(each.video_s for each in trace if each.video_s):
        say(f"Sending a sample video of {duration_s:g} s")
        videos[duration_s] = _measure(remote, model, inputs.video(duration_s))
    classes, seen = [], set[int | str]()
    for each in trace:
        image, video = _interpolated(images, math.prod(each.image_size)), _interpolated(videos, each.video_s)
        rows, pieces = each.images * image.rows + video.rows, each.images * image.pieces + video.pieces
        cached = min(each.input_length, HASHED_TOKENS * len(list(takewhile(seen.__contains__, each.hash_ids))))
        seen.update(each.hash_ids)
        tokens = max(1, each.input_length + rows)
        classes.append(
            RequestClass(1, each.has_media, rows, pieces, max(1, tokens - cached), tokens, each.output_length)
        )
    _check_context([each.prompt_tokens + each.output_tokens for each in classes], max_tokens)
    return merged(classes, rate / len(trace), _fine_key)


def _fine_key(request: RequestClass) -> ClassKey:
    """A target is checked against a class's mean, so wide classes would hide the requests that miss it."""
    sizes = max(1, request.rows), max(_SHORT_TOKENS, request.new_tokens)
    rows, tokens = (round(_CLASSES_PER_DOUBLING * math.log2(size)) for size in sizes)
    return request.has_media, rows, tokens


def _check_context(lengths: list[float], max_tokens: int) -> None:
    if count := sum(length > max_tokens for length in lengths):
        raise BenchError(
            f"{count:,} of the {len(lengths):,} requests exceed the cluster's context of {max_tokens:,} tokens, "
            f"with up to {max(lengths):,.0f}. Leave them out of the file, or serve a longer context"
        )


def _spread(sizes: Iterable[float]) -> list[float]:
    ordered = sorted(sizes)
    return sorted({ordered[round(share * (len(ordered) - 1))] for share in _QUANTILES}) if ordered else []


def _interpolated(samples: dict[float, _Work], size: float) -> _Work:
    """`samples` are in the order of their sizes."""
    return _Work(*(float(np.interp(size, list(samples), column)) for column in zip(*samples.values(), strict=True)))


def _measure(remote: Remote, model: str, url: str) -> _Work:
    messages = [{"role": "user", "content": [content_part(url), content_part("What is this?")]}]
    body = {"model": model, "messages": messages, "max_tokens": 1, "return_timeline": True}
    with remote.request("POST", "/v1/chat/completions", json=body) as response:
        response.read()
        facts = [span["facts"] for span in response.json()["timeline"] if span["role"] == Role.ENCODE]
    return _Work(*(sum(each.get(name, 0) for each in facts) for name in _Work._fields))
