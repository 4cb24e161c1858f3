"""What a router and its media worker say over their socket: a header, then the array that it announces."""

import math
import socket
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

_LENGTH_BYTES = 4


class MediaLimits(msgspec.Struct, frozen=True):
    pixels: int
    duration_s: float


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ValueError(f"its {width}x{height} pixels exceed the server's --max-pixels of {max_pixels}")


class Page(msgspec.Struct, frozen=True):
    index: int
    """Among the pages of a PDF, or the frames of an image file."""
    height: int
    width: int
    is_pdf: bool = False
    """Then it can be rendered at any size."""


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class ReadImage(_Message):
    """Answered by an `Array` of uint8 [H, W, 3], or by `Pages` for a PDF or a file with several."""

    limits: MediaLimits
    max_pages: int


class Pages(_Message):
    """The list ends with the first page beyond `max_pages`."""

    pages: list[Page]


class ReadPage(_Message):
    """Answered by an `Array` of uint8 [H, W, 3]."""

    limits: MediaLimits
    page: Page


class OpenVideo(_Message):
    """Answered by `VideoInfo`. `ReadFrames` must follow."""

    limits: MediaLimits


class VideoInfo(_Message):
    frame_count: int
    fps: float
    height: int
    width: int


class ReadFrames(_Message):
    """Answered by an `Array` for each index."""

    indices: list[int]


class ReadAudio(_Message):
    """Answered by an `Array` of float32 for each window."""

    limits: MediaLimits
    sample_rate: int
    window_samples: int


class Array(_Message):
    dtype: str
    shape: tuple[int, ...]


class Done(_Message):
    """Ends every job. The media worker is free again."""

    refusal: str | None = None


Job = ReadImage | ReadPage | OpenVideo | ReadAudio
Message = Job | Pages | VideoInfo | ReadFrames | Array | Done

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def send(peer: socket.socket, message: Message | NDArray[Any]) -> None:
    header = msgspec.msgpack.encode(
        Array(message.dtype.name, message.shape) if isinstance(message, np.ndarray) else message
    )
    peer.sendall(len(header).to_bytes(_LENGTH_BYTES) + header)
    if isinstance(message, np.ndarray):
        peer.sendall(np.ascontiguousarray(message).data)


def receive(peer: socket.socket) -> Message | NDArray[Any]:
    """Raises EOFError when the peer is gone."""
    message = _decoder.decode(_read(peer, int.from_bytes(_read(peer, _LENGTH_BYTES).data)).data)
    if not isinstance(message, Array):
        return message
    dtype = np.dtype(message.dtype)
    return _read(peer, math.prod(message.shape) * dtype.itemsize).view(dtype).reshape(message.shape)


def _read(peer: socket.socket, size_bytes: int) -> NDArray[np.uint8]:
    data = np.empty(size_bytes, np.uint8)
    rest = data.data
    while len(rest):
        if not (count := peer.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data
