"""The Python face of copy.c."""

from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from functools import cache

import numpy as np
from numpy.typing import NDArray

from common.kernels.build import KernelsUnavailableError, load_library

_STREAM_FROM_BYTES = 256 << 10  # less is better left in the cache


@cache
def host_copier() -> Callable[[NDArray[np.uint8], NDArray[np.uint8]], None]:
    """`np.copyto` for contiguous arrays, faster for large ones where there is a compiler."""
    try:
        stream_copy = load_library("copy.c").stream_copy
    except KernelsUnavailableError:
        return np.copyto
    stream_copy.argtypes = (c_void_p, c_void_p, c_size_t)

    def copy(target: NDArray[np.uint8], source: NDArray[np.uint8]) -> None:
        if source.nbytes >= _STREAM_FROM_BYTES and source.shape == target.shape:
            stream_copy(target.ctypes.data, source.ctypes.data, source.nbytes)
        else:
            np.copyto(target, source)

    return copy
