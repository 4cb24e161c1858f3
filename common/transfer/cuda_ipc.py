"""Pools on a GPU that other processes on this host can read."""

from functools import cache
from typing import Any

import torch

from common.private_names import require_names
from common.rpc.rooms import CudaHandle


def check_cuda_ipc() -> None:
    """torch's public way to share a tensor is to pickle it, and nothing from a peer is unpickled."""
    require_names("torch", torch.UntypedStorage, "_share_cuda_", "_new_shared_cuda")


@cache
def visible_gpus() -> list[str]:
    """By UUID, because two processes may number them differently."""
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def export_pool(pool: torch.Tensor) -> CudaHandle:
    """Raises RuntimeError where the allocator or the driver cannot share memory."""
    storage: Any = pool.untyped_storage()
    index, *fields = storage._share_cuda_()
    return CudaHandle(visible_gpus()[index], *fields)


def map_pool(handle: CudaHandle) -> torch.Tensor:
    index = visible_gpus().index(handle.gpu)
    kind: Any = torch.UntypedStorage
    try:
        storage = kind._new_shared_cuda(
            *(index, handle.memory, handle.size_bytes, handle.offset_bytes),
            *(handle.counter_file, handle.counter_offset, handle.event, handle.needs_event),
        )
    except RuntimeError as error:
        raise OSError(f"CUDA IPC failed: {error}") from error
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
