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
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import torch

from common.config.checkpoint import Checkpoint
from common.config.resources import usable_cores
from common.config.settings import Dtype, EngineName, KernelChoice, NodeSettings
from common.errors import StartupError
from common.kernels.build import KernelsUnavailableError
from common.kernels.native import MAX_HEAD_DIM, MAX_WIDE_HEAD_DIM, PANEL, Kernels

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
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

    @classmethod
    def choose(cls, settings: NodeSettings, checkpoint: Checkpoint) -> Self:
        device = _device(settings.device)
        dtype = _preferred_dtype(settings.dtype)
        kernels, fallbacks = None, []
        if settings.kernels is KernelChoice.NATIVE or (settings.kernels is KernelChoice.AUTO and device.type == "cpu"):
            try:
                kernels = _native_kernels(device, dtype, checkpoint)
            except KernelsUnavailableError as error:
                if settings.kernels is KernelChoice.NATIVE:
                    raise StartupError(f"--kernels native is set, but {error}") from error
                fallbacks.append(f"torch kernels instead of native ones: {error}")
        uses_triton = _uses_triton(settings.kernels, device, fallbacks)
        if settings.dtype is Dtype.AUTO and kernels is None and not _has_fast_bfloat16(device):
            dtype = torch.float32 if device.type == "cpu" else torch.float16
            fallbacks.append(f"{dtype} instead of bfloat16, which torch is slow at on this device")
        for fallback in fallbacks:
            log.warning("using %s", fallback)
        return cls(device, dtype, kernels, fallbacks, uses_triton)

    @classmethod
    def for_vllm(cls, settings: NodeSettings) -> Self:
        """The dtype is the one that an encoder on such a device takes. This leaves CUDA to vLLM's ranks."""
        is_cuda = settings.device != "cpu" and (settings.device != "auto" or torch.cuda.device_count() > 0)
        name = settings.device if ":" in settings.device else "cuda:0" if is_cuda else "cpu"
        return cls(torch.device(name), _preferred_dtype(settings.dtype), None, [], uses_vllm=True)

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
    def kernels_name(self) -> str:
        if self.uses_vllm:
            return EngineName.VLLM
        return KernelChoice.NATIVE if self.kernels else KernelChoice.TRITON if self.uses_triton else KernelChoice.TORCH

    def __str__(self) -> str:
        return f"{self.dtype_name} on {self.device} with {self.kernels_name} kernels"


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


def _preferred_dtype(setting: Dtype) -> torch.dtype:
    return torch.bfloat16 if setting is Dtype.AUTO else getattr(torch, setting)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda:0" if name == "cuda" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {name} is set, but torch sees {torch.cuda.device_count()} CUDA devices")
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the thread's current device
        torch.backends.cudnn.allow_tf32 = False  # or float32 towers would part from the reference
    return device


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


def _native_kernels(device: torch.device, dtype: torch.dtype, checkpoint: Checkpoint) -> Kernels:
    if device.type != "cpu":
        raise KernelsUnavailableError("they run only on a CPU")
    if not checkpoint.architecture.is_tuned:  # its heads are padded, and Gemma 4 has the widest
        return Kernels(dtype, [f"-DMAX_HEAD_DIM={MAX_WIDE_HEAD_DIM}"])
    text = checkpoint.config.get_text_config()
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    if head_dim % PANEL or head_dim > MAX_HEAD_DIM:
        raise KernelsUnavailableError(f"they need a head size that is a multiple of {PANEL}, up to {MAX_HEAD_DIM}")
    return Kernels(dtype)


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
