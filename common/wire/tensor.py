"""A tensor as the wire sees it: a dtype name, a shape and raw bytes."""

import re
from collections.abc import Sequence

_NAMES_BY_SIZE = {
    1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
    2: "uint16 int16 float16 bfloat16",
    4: "uint32 int32 float32 complex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_NUMPY_TYPE = re.compile(r"[<|][biufc](1|2|4|8|16)")
_MAX_RANK = 64


def size_bytes(dtype: str, shape: Sequence[int]) -> int:
    """How many bytes a tensor holds. Raises ValueError for an unknown dtype or a bad shape."""
    numpy_type = _NUMPY_TYPE.fullmatch(dtype)
    size = int(numpy_type[1]) if numpy_type else _SIZES.get(dtype)
    if size is None:
        raise ValueError(f"unknown tensor dtype {dtype[:40]!r}")
    if len(shape) > _MAX_RANK or not all(0 <= extent < 2**63 for extent in shape):
        raise ValueError(f"invalid tensor shape {list(shape[:8])}")
    for extent in shape:
        size *= extent
    return size


class Tensor:
    """Row-major, little-endian data. The buffer is shared with the caller, never copied.

    This is a plain class rather than a struct so that msgspec hands it to the codec's hooks.
    """

    __slots__ = ("data", "dtype", "shape")

    def __init__(self, dtype: str, shape: Sequence[int], data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        expected = size_bytes(dtype, shape)
        if view.nbytes != expected:
            raise ValueError(f"a {dtype} tensor of shape {list(shape)} has {expected} bytes, not {view.nbytes}")
        self.dtype = dtype
        self.shape = list(shape)
        self.data = view.cast("B") if expected else memoryview(b"")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tensor):
            return NotImplemented
        return (self.dtype, self.shape, self.data) == (other.dtype, other.shape, other.data)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype!r}, {self.shape}, <{self.data.nbytes} bytes>)"
