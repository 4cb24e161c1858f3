"""Equal pages of memory, the unit of every transfer: a KV block, or a few rows of an embedding."""

import mmap

import numpy as np
import torch

from common.transfer.arena import create_arena, memory_domain
from common.transfer.messages import ArenaHandle

EMBEDDING_ROWS_PER_PAGE = 16


def embedding_pages(rows: int) -> int:
    return -(-rows // EMBEDDING_ROWS_PER_PAGE)


class Pages:
    """`read` and `write` run on the event loop. On a CPU they avoid torch, which would start a thread pool."""

    def __init__(
        self, count: int, page_bytes: int, device: torch.device, *, layout: str = "", shared: bool = False
    ) -> None:
        self.page_bytes = page_bytes
        self.layout = layout
        """How the bytes of a page are arranged, for consumers that arrange them otherwise."""
        self.arena: ArenaHandle | None = None
        if device.type != "cpu":
            self.data = torch.zeros(count, page_bytes, dtype=torch.uint8, device=device)
            return
        if shared and memory_domain():
            memory, self.arena = create_arena(count * page_bytes)
        else:
            memory = mmap.mmap(-1, count * page_bytes, flags=mmap.MAP_PRIVATE)
        self.data = torch.frombuffer(memory, dtype=torch.uint8).view(count, page_bytes)

    def read(self, page: int) -> memoryview:
        return self.data[page].cpu().numpy().data

    def write(self, page: int, content: memoryview) -> None:
        source = np.frombuffer(content, dtype=np.uint8)
        if self.data.is_cpu:
            self.data[page].numpy()[:] = source
        else:
            self.data[page].copy_(torch.tensor(source))
