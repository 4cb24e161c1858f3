"""Decodes sound to mono at a given rate, in windows that end at pauses."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import BinaryIO

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from router.media.workers.container import Damage, check_duration, open_container, stated_duration_s
from router.media.workers.messages import MediaLimits

Samples = NDArray[np.float32]

_STEPS_PER_S = 100
_PAUSE_STEPS = 30
_MIN_TAIL_S = 3  # a model makes words up for a scrap of sound
_FLAC_SLACK_S = 0.01
_MP3_SLACK_S, _MP3_LEAST_SHARE = 0.2, 0.9


def decode_audio(file: BinaryIO, limits: MediaLimits, rate: int) -> Iterator[Samples]:
    with open_container(file, limits) as container:
        if not container.streams.audio:
            raise ValueError("the file has no sound")
        stream = container.streams.audio[0]
        if stream.codec_context is None:
            raise ValueError("its audio codec is not supported")
        stated_s = stated_duration_s(container, file)
        check_duration(stated_s, limits)
        samples = 0
        for chunk in _mono(_frames(container, stream), rate):
            samples += len(chunk)
            check_duration(samples / rate, limits)
            yield chunk
        if not samples:
            raise ValueError("the file has no sound")
        found_s, name = samples / rate, container.format.name
        if name == "flac" and found_s < stated_s - _FLAC_SLACK_S:  # it states no size in bytes
            raise ValueError(f"the file is truncated: it has {found_s:.1f} of {stated_s:.1f} s")
        if name == "mp3" and found_s < _MP3_LEAST_SHARE * stated_s - _MP3_SLACK_S:  # its reader steps over ruins
            raise ValueError(f"the file is damaged: only {found_s:.1f} of {stated_s:.1f} s can be decoded")


def windows(chunks: Iterable[Samples], rate: int, window_samples: int) -> Iterator[Samples]:
    """Sound that fits one window stays whole. Longer sound is cut in the second half of each window."""
    tail = min(_MIN_TAIL_S * rate, window_samples // 4)
    held: list[Samples] = []
    count = 0
    for chunk in chain(chunks, [None]):
        if chunk is not None:
            held.append(chunk)
            count += len(chunk)
        while count > window_samples + (0 if chunk is None else tail):
            sound = np.concatenate(held)
            first = window_samples // 2
            end = first + _pause(sound[first : min(window_samples, count - tail)], rate)
            yield sound[:end]
            held, count = [sound[end:]], count - end
    yield np.concatenate(held)


def _pause(sound: Samples, rate: int) -> int:
    """The middle of the last stretch that is about as quiet as the quietest."""
    step = rate // _STEPS_PER_S
    energy = np.square(sound[: len(sound) // step * step], dtype=np.float64).reshape(-1, step).sum(axis=1)
    length = min(_PAUSE_STEPS, len(energy))
    stretches = np.convolve(energy, np.ones(length), "valid")
    return int(np.flatnonzero(stretches <= 1.5 * stretches.min())[-1] + length // 2) * step


def _frames(container: InputContainer, stream: AudioStream) -> Iterator[av.AudioFrame]:
    damage = Damage()
    for packet in container.demux(stream):
        with damage.packet():
            yield from packet.decode()
    damage.check()


def _mono(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[Samples]:
    """The mean of the channels. FFmpeg's own downmix is louder than the same sound in mono."""
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(run, [None]):
            for out in resampler.resample(frame):
                channels = out.to_ndarray().reshape(out.samples, -1)
                weights = np.full(channels.shape[1], 1 / channels.shape[1], np.float32)
                mean = (channels @ weights).astype(np.float32, copy=False)
                yield mean if np.isfinite(mean).all() else np.nan_to_num(mean, posinf=1, neginf=-1)
