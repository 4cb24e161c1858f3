"""Settles a node's device, dtype and kernels."""

import ctypes
import logging
import os
import platform
import shutil
import sys
import sysconfig
import threading
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import torch

from common.config.checkpoint import Checkpoint
from common.config.resources import usable_cores
from common.config.settings import INT8, INT8_NEEDS_CPU, Dtype, EngineName, KernelChoice, KvSettings, NodeSettings
from common.device.cuda import has_bfloat16, usable_gpus
from common.errors import StartupError
from common.kernels.build import KernelsUnavailableError
from common.kernels.int8 import FOR_LANGUAGE, FOR_TOWERS, Int8
from common.kernels.native import MAX_HEAD_DIM, MAX_WIDE_HEAD_DIM, PANEL, Kernels

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_OVERFLOW_FLOAT16 = "gemma2", "gemma3", "gemma3_text", "glm4"  # vLLM refuses it for these
_set_num_threads = torch.set_num_threads  # which vLLM later disables


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels | None
    fallbacks: list[str]
    """Where `auto` had to settle for less, and why."""
    uses_triton: bool = False
    uses_vllm: bool = False
    int8: Int8 | None = None
    weight_cache_bytes: int = 0

    @classmethod
    def choose(cls, settings: NodeSettings, checkpoint: Checkpoint) -> Self:
        fallbacks: list[str] = []
        index = settings.device.partition(":")[2]
        device = _device(settings.device, range(int(index), int(index) + 1) if index else None, fallbacks)
        if device.type == "cuda":
            if settings.quantization == INT8:
                raise StartupError(INT8_NEEDS_CPU)
            _prepare_gpu(device)
        kernels = _kernels(settings, device, checkpoint, fallbacks)
        uses_triton = _uses_triton(settings.kernels, device, fallbacks)
        if device.type == "cuda" and not uses_triton and find_spec("torch.backends.python_native"):
            import_module("torch.backends.python_native").triton.disable()  # or some of torch's operators would use it
        dtype = _dtype(settings.dtype, checkpoint, device, kernels is not None, fallbacks)
        return cls(
            device,
            dtype,
            kernels,
            fallbacks,
            uses_triton,
            int8=_int8(settings),
            weight_cache_bytes=settings.weight_cache_size,
        )

    @classmethod
    def for_vllm(cls, settings: NodeSettings, checkpoint: Checkpoint) -> Self:
        """The dtype is the one that an encoder on such a device takes. The CUDA contexts are left to vLLM's ranks."""
        fallbacks: list[str] = []
        device = _device(settings.device, range(1), fallbacks)  # the ranks' GPUs have been made the first ones
        minds_kernels = settings.dtype is Dtype.AUTO and device.type == "cpu" and not _has_fast_bfloat16()
        has_kernels = minds_kernels and _kernels(settings, device, checkpoint, []) is not None
        dtype = _dtype(settings.dtype, checkpoint, device, has_kernels, fallbacks)
        return cls(
            torch.device(settings.device) if ":" in settings.device else device, dtype, None, fallbacks, uses_vllm=True
        )

    def fall_back(self, fallback: str) -> None:
        log.warning("using %s", fallback)
        self.fallbacks.append(fallback)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.kernels else self.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def precision(self) -> str:
        """Nodes that differ in it are never paired."""
        return f"{self.dtype_name} {INT8}" if self.int8 else self.dtype_name

    @property
    def kernels_name(self) -> str:
        if self.uses_vllm:
            return EngineName.VLLM
        return KernelChoice.NATIVE if self.kernels else KernelChoice.TRITON if self.uses_triton else KernelChoice.TORCH

    def __str__(self) -> str:
        return f"{self.precision} on {self.device} with {self.kernels_name} kernels"


def prepare_compute_thread(threads: int | None, nice: int) -> None:
    torch.set_num_threads(threads or usable_cores())
    torch.set_grad_enabled(False)
    if nice:
        # On Linux this reaches only this thread and the pool that it starts, so heartbeats keep their priority.
        target = threading.get_native_id() if sys.platform == "linux" else 0
        os.setpriority(os.PRIO_PROCESS, target, max(nice, os.getpriority(os.PRIO_PROCESS, target)))
    if platform.libc_ver()[0] == "glibc":
        # By default each activation is mapped afresh, and its page faults cost more than filling it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)


def use_threads(threads: int) -> None:
    """On the compute thread, for what it runs next."""
    if threads != torch.get_num_threads():
        _set_num_threads(threads)


def gpu_dtype(setting: Dtype, checkpoint: Checkpoint, has_bfloat16: bool) -> torch.dtype:
    """`auto` chooses as vLLM does."""
    if setting is not Dtype.AUTO:
        return _named_dtype(setting)
    overflows = checkpoint.architecture.model_type in _OVERFLOW_FLOAT16
    if not overflows and (_is_float16(checkpoint) or not has_bfloat16):
        return torch.float16
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _dtype(
    setting: Dtype, checkpoint: Checkpoint, device: torch.device, has_kernels: bool, fallbacks: list[str]
) -> torch.dtype:
    if setting is not Dtype.AUTO:
        return _named_dtype(setting)
    if device.type == "cuda":
        dtype = gpu_dtype(setting, checkpoint, is_fast := has_bfloat16(device.index))
        if not is_fast and not _is_float16(checkpoint):
            fallbacks.append(f"{dtype} instead of bfloat16, which this GPU lacks")
        return dtype
    if not has_kernels and not _has_fast_bfloat16():
        fallbacks.append(f"{torch.float32} instead of bfloat16, which torch is slow at on this device")
        return torch.float32
    if _is_float16(checkpoint):
        fallbacks.append(
            "bfloat16 instead of the checkpoint's float16, which is slow on a CPU: "
            "--dtype float32 keeps every bit, in twice the memory"
        )
    return torch.bfloat16


def _named_dtype(setting: Dtype) -> torch.dtype:
    return torch.bfloat16 if setting is Dtype.AUTO else getattr(torch, setting)


def _is_float16(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    return (config.dtype or config.get_text_config().dtype) in (torch.float16, "float16")


def _device(name: str, indexes: range | None, fallbacks: list[str]) -> torch.device:
    gpus, problem = usable_gpus(name, indexes)
    if problem:
        fallbacks.append(f"the CPU instead of the GPU: {problem}")
    return torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")


def _prepare_gpu(device: torch.device) -> None:
    torch.cuda.set_device(device)  # Triton launches on the thread's current device
    torch.backends.cudnn.allow_tf32 = False  # or float32 towers would part from the reference
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length, and so for most pictures


def _int8(settings: NodeSettings) -> Int8 | None:
    if settings.quantization != INT8:
        return None
    return FOR_LANGUAGE if isinstance(settings, KvSettings) else FOR_TOWERS


def _kernels(
    settings: NodeSettings, device: torch.device, checkpoint: Checkpoint, fallbacks: list[str]
) -> Kernels | None:
    if settings.kernels is KernelChoice.NATIVE or (settings.kernels is KernelChoice.AUTO and device.type == "cpu"):
        try:
            return _native_kernels(device, _named_dtype(settings.dtype), checkpoint, _int8(settings))
        except KernelsUnavailableError as error:
            if settings.kernels is KernelChoice.NATIVE:
                raise StartupError(f"--kernels native is set, but {error}") from error
            fallbacks.append(f"torch kernels instead of native ones: {error}")
    return None


def _uses_triton(choice: KernelChoice, device: torch.device, fallbacks: list[str]) -> bool:
    if choice is not KernelChoice.TRITON and (choice is not KernelChoice.AUTO or device.type != "cuda"):
        return False
    if not find_spec("triton"):
        problem = "Triton is not installed"
    elif device.type != "cuda":
        problem = "" if os.environ.get("TRITON_INTERPRET") == "1" else "it needs a GPU"
    else:
        has_compiler = "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")
        has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        problem = "" if has_compiler and has_headers else "Triton needs a C compiler and Python's headers"
    if problem and choice is KernelChoice.TRITON:
        raise StartupError(f"--kernels triton is set, but {problem}")
    if problem:
        fallbacks.append(f"torch kernels without CUDA graphs: {problem}")
    return not problem


def _native_kernels(device: torch.device, dtype: torch.dtype, checkpoint: Checkpoint, int8: Int8 | None) -> Kernels:
    if device.type != "cpu":
        raise KernelsUnavailableError("they run only on a CPU")
    if not checkpoint.architecture.is_tuned:  # its heads are padded, and Gemma 4 has the widest
        return Kernels(dtype, [f"-DMAX_HEAD_DIM={MAX_WIDE_HEAD_DIM}"], int8)
    text = checkpoint.config.get_text_config()
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    if head_dim % PANEL or head_dim > MAX_HEAD_DIM:
        raise KernelsUnavailableError(f"they need a head size that is a multiple of {PANEL}, up to {MAX_HEAD_DIM}")
    return Kernels(dtype, int8=int8)


def _has_fast_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
