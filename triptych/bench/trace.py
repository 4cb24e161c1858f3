"""A traffic file: one request on each line, in the format of Mooncake's traces, with fields of ours for media."""

import logging
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from triptych.bench.inputs import PHOTO_SIZE, BenchError

log = logging.getLogger(__name__)

HASHED_TOKENS = 512

_Side = Annotated[int, Meta(ge=16, le=16_384)]


class TracedRequest(msgspec.Struct, frozen=True):
    input_length: Annotated[int, Meta(ge=0, le=2**24)]
    """Tokens of text."""
    output_length: Annotated[int, Meta(ge=1, le=2**24)]
    timestamp: Annotated[float, Meta(ge=0)] = 0
    """In milliseconds."""
    hash_ids: tuple[int | str, ...] = ()
    """One for every `HASHED_TOKENS` of the text. Requests whose first ids are equal share that prefix."""
    images: Annotated[int, Meta(ge=0, le=256)] = 0
    image_size: tuple[_Side, _Side] = PHOTO_SIZE
    video_s: Annotated[float, Meta(ge=0, le=3600)] = 0

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.video_s)


def read_trace(path: Path) -> list[TracedRequest]:
    """In the order of their arrival."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise BenchError(f"cannot read {path} as UTF-8 text: {error}") from error
    requests, fields, untimed = [], set[str](), []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                given = msgspec.json.decode(line, type=dict[str, Any])
                fields.update(values := {name: value for name, value in given.items() if value is not None})
                requests.append(msgspec.convert(values, TracedRequest, strict=False))  # pandas writes 1 as 1.0
                untimed += [] if "timestamp" in values else [number]
        except msgspec.MsgspecError as error:
            raise BenchError(f"{path}, line {number}: {error}") from error
    if not requests:
        raise BenchError(f"{path} has no requests")
    if 0 < len(untimed) < len(requests):
        raise BenchError(f"{path}, line {untimed[0]}: it has no timestamp, but other lines have one")
    if unknown := sorted(fields - {*TracedRequest.__struct_fields__}):
        log.warning("warning: these fields of %s have no effect: %s", path, ", ".join(map(repr, unknown)))
    return sorted(requests, key=attrgetter("timestamp"))


def span_s(trace: list[TracedRequest]) -> float:
    return (trace[-1].timestamp - trace[0].timestamp) / 1000


def rate_of(trace: list[TracedRequest]) -> float | None:
    """Requests in a second. None if all come at once."""
    return (len(trace) - 1) / span_s(trace) if span_s(trace) else None
