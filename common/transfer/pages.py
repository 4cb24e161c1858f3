"""Equal pages of memory, the unit of every transfer: a KV block, or a few rows of an embedding."""

import mmap
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from common.device.copies import SideCopy, host_buffer, upload_integers
from common.device.sizing import STAGING_BYTES
from common.kernels.copy import host_copier
from common.rpc.rooms import ArenaHandle
from common.transfer.arena import create_arena, memory_domain

Bytes = NDArray[np.uint8] | torch.Tensor
"""[pages, page_bytes]. Host memory is numpy here: this runs on the event loop, where torch would start threads."""

_CALLS_TO_GATHER = 3  # a gather, a copy between devices and a scatter


def runs(*sides: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first index and the length of each stretch in which every one of these page lists counts up by one."""
    count = len(sides[0])
    breaks = {i for side in sides for i, (a, b) in enumerate(pairwise(side), start=1) if b != a + 1}
    return ((start, end - start) for start, end in pairwise(sorted({0, *breaks, count})))


def copy_pages(source: torch.Tensor, pages: Sequence[int], target: torch.Tensor, targets: Sequence[int]) -> None:
    """Between pools of which one is on a device, where every call costs the host time.

    A cache that has been full for long has few neighbours left, so short runs go together through a staging buffer.
    """
    step = max(1, STAGING_BYTES // source.shape[1])
    stretches = list(runs(pages, targets))
    # A host's buffer is never split: indexing it would run on the host, and not wait for the device.
    is_between_devices = source.is_cpu == target.is_cpu
    scattered: list[int] = []
    for index, count in stretches:
        if len(stretches) <= _CALLS_TO_GATHER or (is_between_devices and count * _CALLS_TO_GATHER >= step):
            target[targets[index] :][:count].copy_(source[pages[index] :][:count], non_blocking=True)
        else:
            scattered += range(index, index + count)
    if not scattered:
        return
    source, target = source.view(torch.int64), target.view(torch.int64)  # these kernels move one element in a thread
    from_index = _as_index([pages[index] for index in scattered], source.device)
    to_index = _as_index([targets[index] for index in scattered], target.device)
    for first in range(0, len(scattered), step):
        _scatter(_gather(source, from_index[first : first + step]), target, to_index[first : first + step])


def _as_index(pages: list[int], device: torch.device) -> range | torch.Tensor:
    run = range(pages[0], pages[0] + len(pages))
    return run if pages == list(run) else upload_integers(pages, device)


def _gather(pool: torch.Tensor, index: range | torch.Tensor) -> torch.Tensor:
    return pool[index.start : index.stop] if isinstance(index, range) else pool.index_select(0, index)


def _scatter(rows: torch.Tensor, pool: torch.Tensor, index: range | torch.Tensor) -> None:
    if isinstance(index, range):
        pool[index.start : index.stop].copy_(rows, non_blocking=True)
    else:
        pool.index_copy_(0, index, rows.to(pool.device, non_blocking=True))


class Pages:
    def __init__(
        self, count: int, page_bytes: int, device: torch.device, *, layout: str = "", shared: bool = False
    ) -> None:
        self.count = count
        self.page_bytes = page_bytes
        self.device = device
        self.layout = layout
        """How the bytes of a page are arranged, for consumers that arrange them otherwise."""
        self.arena: ArenaHandle | None = None
        if device.type != "cpu":
            self.data = torch.zeros(count, page_bytes, dtype=torch.uint8, device=device)
            self._host = None
            return
        if shared and memory_domain():
            memory, self.arena = create_arena(count * page_bytes)
        else:
            memory = mmap.mmap(-1, count * page_bytes, flags=mmap.MAP_PRIVATE)
        self.data = torch.frombuffer(memory, dtype=torch.uint8).view(count, page_bytes)
        self._host, self._copy = self.data.numpy(), host_copier()

    def read(self, pages: list[int]) -> list[memoryview]:
        """On a CPU these are the pages themselves."""
        if self._host is not None:
            return [self._host[page].data for page in pages]
        buffer, copy = host_buffer((len(pages), self.page_bytes), self.device), SideCopy(self.device)
        with copy.issuing():
            copy_pages(self.data, pages, buffer, range(len(pages)))
        copy.wait()
        return [row.data for row in buffer.numpy()]

    def write(self, targets: list[int], source: Bytes, pages: list[int]) -> SideCopy:
        """Copy these pages of a peer's pool."""
        if isinstance(source, np.ndarray) and self._host is None:
            return self.write_each(targets, [source[page] for page in pages])
        copy = SideCopy(self.device)
        if self._host is None:
            with copy.issuing():
                copy_pages(torch.as_tensor(source), pages, self.data, targets)
            return copy
        for index, count in runs(pages, targets):
            self._copy(self._host[targets[index] :][:count], np.asarray(source[pages[index] :][:count]))
        return copy

    def write_each(self, targets: list[int], sources: Sequence[NDArray[np.uint8]]) -> SideCopy:
        """Store pages that lie apart in host memory."""
        copy = SideCopy(self.device)
        if self._host is not None:
            for target, source in zip(targets, sources, strict=True):
                self._copy(self._host[target], source)
            return copy
        buffer = host_buffer((len(sources), self.page_bytes), self.device)
        np.stack(sources, out=buffer.numpy())
        with copy.issuing():
            copy_pages(buffer, range(len(sources)), self.data, targets)
        return copy

    def convert_layout(self, pages: list[int], layout: str) -> SideCopy:
        """Rearrange pages that were written in another layout. Raises ValueError if that is not possible."""
        raise ValueError(f"cannot read pages in the layout {layout[:20]!r}")
