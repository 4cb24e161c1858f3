"""Opens a video or audio file with FFmpeg, in the formats that hold their own data."""

from typing import BinaryIO

import av
from av.container import InputContainer

from router.decoding.messages import Limits
from router.decoding.truncation import check_complete

# Not hls, dash, concat and their like, which name other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,gif,ogg,wav,w64,mp3,flac,aac,aiff,caf,amr,au,ac3"


def open_container(file: BinaryIO, limits: Limits) -> InputContainer:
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


def check_duration(duration_s: float, limits: Limits) -> None:
    if duration_s > limits.duration_s:
        raise ValueError(f"it is longer than the server's --max-duration-s of {limits.duration_s:g}")


def check_stated_duration(container: InputContainer, limits: Limits) -> None:
    """A recorder that writes as it goes states none, or a placeholder. So the true length is checked as well."""
    if container.duration and container.format.name not in ("aac", "mpegts", "mpeg"):  # FFmpeg only guesses theirs
        check_duration(container.duration / av.time_base, limits)
