"""Opens a video or audio file with FFmpeg, in the formats that hold their own data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import av
from av.container import InputContainer

from router.media.workers.messages import MediaLimits
from router.media.workers.truncation import check_complete, has_mp3_length

# Not hls, dash, concat and their like, which name other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,gif,ogg,wav,w64,mp3,flac,aac,aiff,caf,amr,au,ac3"
_GUESSED_DURATIONS = ("aac", "ac3", "amr", "mpegts", "mpeg", "mpegvideo")  # from the bit rate, or the last timestamp
_HARMLESS_PACKETS, _HARMLESS_SHARE = 2, 0.1


class Damage:
    """A few bad packets are skipped, such as a tag between two joined MP3s. With more, the answer would be wrong."""

    def __init__(self) -> None:
        self._packets = self._bad = 0

    @contextmanager
    def packet(self) -> Iterator[None]:
        self._packets += 1
        try:
            yield
        except av.InvalidDataError:
            self._bad += 1

    def check(self) -> None:
        if self._bad > max(_HARMLESS_PACKETS, _HARMLESS_SHARE * self._packets):
            raise ValueError(f"the file is damaged: {self._bad} of {self._packets} packets cannot be decoded")


def open_container(file: BinaryIO, limits: MediaLimits) -> InputContainer:
    check_complete(file)
    file.seek(0)
    try:
        container = av.open(
            file,
            "r",
            container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "none"},
            options={"max_pixels": str(min(limits.pixels, 2**31 - 1))},  # probing decodes a frame
            metadata_errors="ignore",
        )
    except (av.FFmpegError, OSError) as error:
        raise ValueError("the file is truncated, or is not video or audio in a supported format") from error
    return container


def check_duration(duration_s: float, limits: MediaLimits) -> None:
    if duration_s > limits.duration_s:
        raise ValueError(f"it is longer than the server's --max-duration-s of {limits.duration_s:g}")


def stated_duration_s(container: InputContainer, file: BinaryIO) -> float:
    """0 where FFmpeg only guesses. A recorder that writes as it goes states none, so check the true length as well."""
    name = container.format.name
    if name in _GUESSED_DURATIONS or (name == "mp3" and not has_mp3_length(file)):
        return 0
    end = container.duration or 0
    if name.startswith("matroska"):  # it states the time at which it ends, and a cut from a broadcast starts late
        return 0 if container.start_time is None else (end - container.start_time) / av.time_base
    return end / av.time_base
