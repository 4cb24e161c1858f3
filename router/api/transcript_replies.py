"""A transcript in each of its formats."""

import codecs
import html
import math
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from common.api.fields import Usage
from router.api.replies import WithTimeline
from router.generation.segments import Segment, Token

_SEEK_FRAMES_PER_S = 100


class DurationUsage(TypedDict):
    type: Literal["duration"]
    seconds: int


class TokenUsage(TypedDict):
    type: Literal["tokens"]
    input_tokens: int
    output_tokens: int
    total_tokens: int


class TranscriptLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TranscriptSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcript(WithTimeline):
    """`task`, `language`, `duration` and `segments` come with `verbose_json`."""

    text: str
    usage: DurationUsage
    logprobs: NotRequired[list[TranscriptLogprob]]
    task: NotRequired[Literal["transcribe", "translate"]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TranscriptSegment]]


class TranscriptDelta(TypedDict):
    type: Literal["transcript.text.delta"]
    delta: str
    logprobs: NotRequired[list[TranscriptLogprob]]


class TranscriptDone(WithTimeline):
    type: Literal["transcript.text.done"]
    text: str
    logprobs: NotRequired[list[TranscriptLogprob]]
    usage: NotRequired[TokenUsage]


def plain_text(segments: list[Segment]) -> str:
    return "".join(segment.text for segment in segments).lstrip()


def duration_usage(duration_s: float) -> DurationUsage:
    return {"type": "duration", "seconds": math.ceil(duration_s)}


def token_usage(usage: Usage) -> TokenUsage:
    given, made = usage.input_tokens, usage.output_tokens
    return {"type": "tokens", "input_tokens": given, "output_tokens": made, "total_tokens": given + made}


def logprobs(tokens: Iterable[Token]) -> list[TranscriptLogprob]:
    return [
        {
            "token": token.spelling.decode(errors="backslashreplace"),
            "logprob": token.logprobs.chosen,
            "bytes": [*token.spelling],
        }
        for token in tokens
        if token.spelling
    ]


def deltas(segment: Segment) -> Iterator[tuple[str, list[Token]]]:
    """Its text in the smallest parts that are whole characters, each with its tokens."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    held = []
    for count, token in enumerate(segment.tokens, 1):
        held.append(token)
        if text := decoder.decode(token.spelling, final=count == len(segment.tokens)):
            yield text, held
            held = []


def described(segments: list[Segment]) -> list[TranscriptSegment]:
    return [
        TranscriptSegment(
            id=index,
            seek=round(segment.seek_s * _SEEK_FRAMES_PER_S),
            start=round(segment.extent.start_s, 3),
            end=round(segment.extent.end_s, 3),
            text=segment.text,
            tokens=[token.id for token in segment.tokens],
            temperature=segment.decoding.temperature,
            avg_logprob=segment.decoding.avg_logprob,
            compression_ratio=segment.decoding.compression_ratio,
            no_speech_prob=segment.decoding.no_speech_prob,
        )
        for index, segment in enumerate(segments)
    ]


def srt(segments: list[Segment]) -> str:
    return "".join(f"{number}\n{_times(each, ',')}\n{_line(each)}\n\n" for number, each in enumerate(segments, 1))


def vtt(segments: list[Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(time_s: float) -> str:
        seconds, milliseconds = divmod(round(1000 * round(time_s, 3)), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"

    return " --> ".join(map(clock, segment.extent))


def _line(segment: Segment) -> str:
    """A blank line would end the cue, and an arrow would be read as the times of the next."""
    return re.sub("--+>", "->", " ".join(segment.text.split()))
