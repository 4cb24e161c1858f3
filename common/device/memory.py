"""How large a KV pool is when the operator names no size."""

from collections.abc import Callable

import torch

from common.config.resources import usable_memory_bytes

_HOST_SHARE = 0.125
_GPU_MARGIN_BYTES = 1 << 30  # the CUDA context, libraries and graphs, which torch does not count


def host_pool_bytes() -> int:
    return int(usable_memory_bytes() * _HOST_SHARE)


def gpu_pool_bytes(*, free: int, total: int, share: float, held: int, step: int) -> int:
    """What is left of the node's share, and really free, after the weights and a step's activations.

    A step counts twice, because graphs keep activations of their own.
    """
    return max(0, min(free, int(share * total) - held) - 2 * step - _GPU_MARGIN_BYTES)


def default_pool_bytes(device: torch.device, share: float, largest_step: Callable[[], object]) -> int:
    """Call this once the weights are loaded."""
    if device.type != "cuda":
        return host_pool_bytes()
    torch.cuda.reset_peak_memory_stats(device)
    largest_step()
    step = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return gpu_pool_bytes(free=free, total=total, share=share, held=torch.cuda.memory_reserved(device), step=step)
