"""Measures what a node has left for its pools, for when the operator names no sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from common.config.resources import usable_memory_bytes
from common.device.sizing import process_bytes, step_reserve_bytes
from common.errors import StartupError, summary

ADVICE = (
    "Stop what else uses the GPU; lower --max-batch, --chunk-tokens or a pool's size; "
    "or use a larger GPU, several with --engine vllm --tensor-parallel-size, or --device cpu"
)
_HOST_SHARE = 0.125


def host_pool_bytes() -> int:
    return int(usable_memory_bytes() * _HOST_SHARE)


def gpu_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None


def room_bytes(*, free: int, total: int, share: float, held: int, step: int) -> int:
    """What is left of the node's share, and really free, after the weights and a step's activations.

    The node's context is not among what is free, but it grows as further kernels are loaded.
    """
    process = process_bytes(total)
    return max(0, min(free - process // 2, int(share * total) - held - process) - step_reserve_bytes(step))


def measure_room_bytes(device: torch.device, share: float, largest_step: Callable[[], object]) -> int:
    """On a GPU, once the weights are loaded."""
    torch.cuda.reset_peak_memory_stats(device)
    largest_step()
    step = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return room_bytes(free=free, total=total, share=share, held=torch.cuda.memory_reserved(device), step=step)


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator has a class for it. A context, cuBLAS and Triton raise plain errors."""
    words = "out of memory", "_ALLOC_FAILED"
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise StartupError(f"the GPU ran out of memory while the node started. {ADVICE}. {summary(error)}") from error
