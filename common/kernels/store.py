"""The memory of packed weights. It is handed out in order, so a file that one process has filled serves the next."""

import mmap
import os
from collections.abc import Callable
from contextlib import suppress

import torch

Fill = Callable[[torch.Tensor], object]

_SLAB_BYTES, _HUGE_PAGE_BYTES, _ALIGNMENT = 64 << 20, 2 << 20, 64


class WeightStore:
    """In private memory. Weights share large slabs, so that huge pages can back them: a step streams them all."""

    is_filled = False
    """Whether it has the weights already, and needs only their shapes."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._slab, self._slab_start = torch.empty(0, dtype=torch.uint8), 0

    def take(self, size_bytes: int, fill: Fill) -> torch.Tensor:
        """The next bytes. They stay valid as long as the tensor lives."""
        start, end = self.used_bytes, self.used_bytes + size_bytes
        if end > self._slab_start + len(self._slab):
            self._slab_start = start - start % _HUGE_PAGE_BYTES
            memory = self._map(self._slab_start, max(_SLAB_BYTES, end - self._slab_start))
            with suppress(AttributeError, OSError):  # only Linux has them
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._slab = torch.frombuffer(memory, dtype=torch.uint8)
        self.used_bytes = end + -end % _ALIGNMENT
        taken = self._slab[start - self._slab_start : end - self._slab_start]
        if not self.is_filled:
            fill(taken)
        return taken

    def _map(self, start: int, size_bytes: int) -> mmap.mmap:
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)


class FillingStore(WeightStore):
    """In a new file. If that cannot grow any more, the rest goes to private memory and `failure` says why."""

    def __init__(self, descriptor: int, check_growth: Callable[[int], None]) -> None:
        super().__init__()
        self._descriptor, self._check_growth = descriptor, check_growth
        self.failure: OSError | None = None

    def _map(self, start: int, size_bytes: int) -> mmap.mmap:
        if not self.failure:
            try:
                self._check_growth(start + size_bytes)
                os.posix_fallocate(self._descriptor, start, size_bytes)  # or a full disk would kill the process
                return mmap.mmap(self._descriptor, size_bytes, offset=start)
            except OSError as error:
                self.failure = error
        return super()._map(start, size_bytes)


class FilledStore(WeightStore):
    """In a file that `FillingStore` wrote. Processes share its pages."""

    is_filled = True

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def _map(self, start: int, size_bytes: int) -> mmap.mmap:
        size_bytes = min(size_bytes, os.fstat(self._descriptor).st_size - start)
        return mmap.mmap(self._descriptor, size_bytes, access=mmap.ACCESS_COPY, offset=start)
