"""Equal pages of memory, the unit of every transfer: a KV block, or a few rows of an embedding."""

import mmap
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from common.device.copies import SideCopy, host_buffer
from common.kernels.copy import host_copier
from common.rpc.rooms import ArenaHandle
from common.transfer.arena import create_arena, memory_domain

Bytes = NDArray[np.uint8] | torch.Tensor
"""[pages, page_bytes]. Host memory is numpy here: this runs on the event loop, where torch would start threads."""


def runs(*sides: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The first index and the length of each stretch in which every one of these page lists counts up by one."""
    count = len(sides[0])
    breaks = {i for side in sides for i, (a, b) in enumerate(pairwise(side), start=1) if b != a + 1}
    return ((start, end - start) for start, end in pairwise(sorted({0, *breaks, count})))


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
            for index, count in runs(pages):
                buffer[index : index + count].copy_(self.data[pages[index] : pages[index] + count], non_blocking=True)
        copy.wait()
        return [row.data for row in buffer.numpy()]

    def write(self, targets: list[int], sources: Sequence[Bytes]) -> SideCopy:
        """Store `sources`, one after another. Each goes to consecutive pages."""
        copy, index = SideCopy(self.device), 0
        with copy.issuing():
            for source in sources:
                pages = slice(targets[index], targets[index] + len(source))
                index += len(source)
                if self._host is not None:
                    self._copy(self._host[pages], np.asarray(source))
                else:
                    self.data[pages].copy_(self._staged(source), non_blocking=True)
        return copy

    def convert_layout(self, pages: list[int], layout: str) -> SideCopy:
        """Rearrange pages that were written in another layout. Raises ValueError if that is not possible."""
        raise ValueError(f"cannot read pages in the layout {layout[:20]!r}")

    def _staged(self, source: Bytes) -> torch.Tensor:
        if isinstance(source, torch.Tensor):
            return source
        buffer = host_buffer(source.shape, self.device)
        buffer.numpy()[:] = source
        return buffer
