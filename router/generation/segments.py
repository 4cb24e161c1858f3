"""What Whisper made of a sound: whether to believe it, and when each part was said."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from common.scheduling.sampling_params import Logprobs
from router.media.voice_activity import Interval

# As in Whisper's reference decoding.
_MAX_COMPRESSION_RATIO = 2.4
_MIN_AVG_LOGPROB = -1.0
_MAX_NO_SPEECH_PROB = 0.6
_LOOP_TOKENS = 224

# Noise that comes and goes gets a `no_speech_prob` of only 0.3 to 0.6, as a lone word may. It takes a second sign.
DOUBTFUL_NO_SPEECH_PROB = 0.25
_GARBAGE_AVG_LOGPROB = -1.5

_SLIVER_S = 1.0


class Token(NamedTuple):
    id: int
    logprobs: Logprobs
    spelling: bytes
    time_s: float | None
    """Of a timestamp, from the start of what the model heard."""


def text_of(tokens: Iterable[Token]) -> str:
    return b"".join(token.spelling for token in tokens).decode(errors="replace")


def compression_ratio(tokens: Iterable[Token]) -> float:
    text = text_of(tokens).strip().encode()
    return len(text) / len(zlib.compress(text))


def is_endless(tokens: list[Token]) -> bool:
    """Whether to give an output up here. Words that were really repeated would have ended by now."""
    return len(tokens) == _LOOP_TOKENS and compression_ratio(tokens) > _MAX_COMPRESSION_RATIO


@dataclass(frozen=True)
class Decoding:
    """One try at one sound."""

    tokens: list[Token]
    """With the end of text, unless it was cut off."""
    is_cut_off: bool
    temperature: float
    no_speech_prob: float

    @cached_property
    def avg_logprob(self) -> float:
        return fmean(token.logprobs.chosen for token in self.tokens)

    @cached_property
    def compression_ratio(self) -> float:
        return compression_ratio(self.tokens)

    @property
    def loops(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION_RATIO

    @property
    def is_no_speech(self) -> bool:
        return self.no_speech_prob > _MAX_NO_SPEECH_PROB and self.avg_logprob < _MIN_AVG_LOGPROB

    @property
    def is_unlikely(self) -> bool:
        return self.avg_logprob < _MIN_AVG_LOGPROB


def best_of(failed: Sequence[Decoding]) -> Decoding | None:
    """The likeliest that is no endless loop. The reference takes the last, which garbles speech that does repeat.

    None if the sound seems to be no speech after all.
    """
    ended = [each for each in failed if not (each.loops and each.is_cut_off)]
    best = max(ended or failed, key=lambda each: each.avg_logprob)
    is_garbage = not ended or best.avg_logprob < _GARBAGE_AVG_LOGPROB
    return None if is_garbage and best.no_speech_prob > DOUBTFUL_NO_SPEECH_PROB else best


@dataclass(frozen=True)
class Segment:
    """Its times count from the recording's start."""

    extent: Interval
    tokens: list[Token]
    language: str
    decoding: Decoding
    seek_s: float
    """Where the sound of that decoding begins."""

    @property
    def text(self) -> str:
        return text_of(self.tokens)


def split(tokens: list[Token]) -> Iterator[list[Token]]:
    """Runs of text, each with the timestamps around it. The last may lack its end, or be a start alone."""
    run: list[Token] = []
    for token in tokens:
        if token.spelling or token.time_s is not None:
            run.append(token)
        if token.time_s is not None and len(run) > 1:
            yield run
            run = []
    if run:
        yield run


def is_finished(run: list[Token]) -> bool:
    return len(run) > 1 and run[-1].time_s is not None


def narrowed(extent: Interval, activity: list[Interval]) -> Interval | None:
    """Without the pauses at its ends, which Whisper counts as part of a segment. None if there is nothing else.

    A segment's end may also reach a little into the next sentence, beyond a pause. Such a sliver does not count.
    """
    touched = [run for run in activity if run.overlap_s(extent)]
    runs = [run for run in touched if run.overlap_s(extent) >= min(_SLIVER_S, run.length_s / 2)] or touched
    return Interval(max(extent.start_s, runs[0].start_s), min(extent.end_s, runs[-1].end_s)) if runs else None
