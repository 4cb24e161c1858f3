"""Messages to frames and back. Frame 0 is MessagePack; large tensors follow it, uncopied."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.msgpack import Ext

from common.wire.tensor import Tensor

Frame = bytes | bytearray | memoryview
T = TypeVar("T")

_INLINE_EXT_TYPE = 3
_OUT_OF_BAND_BYTES = 256


class WireError(ValueError):
    """The frames are not a valid message of the expected type."""


def encode(message: object) -> list[Frame]:
    """The frames of a message. Those after the first share memory with its tensors."""
    frames: list[Frame] = [b""]

    def write_tensor(value: object) -> object:
        if not isinstance(value, Tensor):
            raise TypeError(f"the wire cannot carry a {type(value).__name__}")
        if value.data.nbytes < _OUT_OF_BAND_BYTES:
            return value.dtype, value.shape, Ext(_INLINE_EXT_TYPE, value.data)
        frames.append(value.data)
        return value.dtype, value.shape, len(frames) - 1

    frames[0] = msgspec.msgpack.encode(message, enc_hook=write_tensor)
    return frames


def decode(frames: Sequence[Any], kind: type[T]) -> T:
    """The message in these frames, which may be any buffers. Its large tensors are views of them."""

    def read_tensor(_: type, value: Any) -> Tensor:
        match value:
            case [str(dtype), list(shape), data] if all(type(extent) is int for extent in shape):
                if isinstance(data, Ext):
                    return Tensor(dtype, shape, bytes(data.data))
                if type(data) is int and 0 < data < len(frames):
                    return Tensor(dtype, shape, frames[data])
                raise ValueError("tensor data is neither inline nor the number of a frame")
        raise ValueError("a tensor is an array of dtype, shape and data")

    if not frames:
        raise WireError("a message has at least one frame")
    try:
        return msgspec.msgpack.decode(frames[0], type=kind, dec_hook=read_tensor, ext_hook=_read_ext)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise WireError(f"malformed message: {error}") from error


def _read_ext(code: int, data: memoryview) -> Ext:
    if code != _INLINE_EXT_TYPE:
        raise ValueError(f"ext type {code} is refused")  # types 1 and 2 are pickles
    return Ext(code, bytes(data))
