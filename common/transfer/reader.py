"""Copies the parts of one producer, by the transport that it chose."""

import numpy as np

from common.device.copies import Copy
from common.rpc.rooms import ArenaHandle, CudaHandle, NixlHandle, Part, PoolDescriptor, Transport
from common.transfer.arena import map_arena
from common.transfer.cuda_ipc import map_pool
from common.transfer.pages import Bytes, Pages
from common.transfer.transports import Transports

_ADVICE = "With --transport auto on both nodes, they would take another transport"


class Reader:
    def __init__(self, transports: Transports) -> None:
        self._transports = transports
        self._descriptor: PoolDescriptor | None = None
        self._mapped: Bytes | None = None

    def copy(self, part: Part, frames: list[memoryview], pool: Pages, targets: list[int]) -> Copy:
        """Raises ValueError or OSError."""
        descriptor, pages = part.descriptor, part.pages
        if descriptor is None or descriptor.page_bytes != pool.page_bytes:
            raise ValueError(f"the producer's pages do not have {pool.page_bytes} bytes each")
        if min(pages) < 0 or max(pages) >= descriptor.pages:
            raise ValueError("the producer named a page outside its pool")
        try:
            self.open(descriptor, pool)
        except OSError as error:
            raise OSError(f"cannot open the producer's pool: {error}. {_ADVICE}") from error
        if isinstance(descriptor.handle, NixlHandle) and self._transports.nixl:
            copy: Copy = self._transports.nixl.read(descriptor.handle, pages, pool, targets)
        elif self._mapped is not None:
            copy = _Holding(pool.write(targets, self._mapped, pages), self._mapped)
        elif len(frames) == len(pages) and all(frame.nbytes == pool.page_bytes for frame in frames):
            copy = pool.write_each(targets, [np.frombuffer(frame, np.uint8) for frame in frames])
        else:
            raise ValueError("the producer's frames do not match its pages")
        return copy if descriptor.layout == pool.layout else _Converting(copy, pool, targets, descriptor.layout)

    def close(self) -> None:
        """A mapping would keep a dead producer's pool in memory."""
        if self._descriptor and isinstance(self._descriptor.handle, NixlHandle) and self._transports.nixl:
            self._transports.nixl.disconnect(self._descriptor.handle)
        self._descriptor = self._mapped = None

    def open(self, descriptor: PoolDescriptor, pool: Pages) -> None:
        """Raises OSError if the producer's pool cannot be reached that way, and ValueError if it makes no sense."""
        if descriptor == self._descriptor:
            return
        self.close()
        shape, transport = (descriptor.pages, descriptor.page_bytes), Transport.SHM
        match descriptor.handle:
            case None:
                transport = Transport.TCP
            case ArenaHandle():
                self._mapped = np.frombuffer(map_arena(descriptor.handle), np.uint8).reshape(shape)
            case CudaHandle() if (
                not pool.data.is_cpu and descriptor.handle.size_bytes == descriptor.pages * descriptor.page_bytes
            ):
                self._mapped = map_pool(descriptor.handle).view(shape)
            case NixlHandle() if self._transports.nixl:
                self._transports.nixl.connect(descriptor.handle)
                transport = Transport.NIXL
            case _:
                raise ValueError("the producer chose a transport that this node does not have")
        self._descriptor = descriptor
        self._transports.note_used(transport)


class _Holding:
    """Keeps the source mapped while a device reads it."""

    def __init__(self, copy: Copy, source: Bytes) -> None:
        self._copy, self._source = copy, source

    def is_done(self) -> bool:
        return self._copy.is_done()


class _Converting:
    """Rearranges the pages once they have landed."""

    def __init__(self, copy: Copy, pool: Pages, pages: list[int], layout: str) -> None:
        self._copy, self._pool, self._pages = copy, pool, pages
        self._layout: str | None = layout

    def is_done(self) -> bool:
        if self._layout is not None:
            if not self._copy.is_done():
                return False
            try:
                self._copy, self._layout = self._pool.convert_layout(self._pages, self._layout), None
            except ValueError as error:
                raise OSError(error) from error
        return self._copy.is_done()
