"""The Python face of kernels.c: weight packing and the calls that towers make."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_float, c_int, c_int32, c_void_p

import torch

from common.kernels.build import KernelsUnavailableError, load_library

PANEL = 16
MAX_HEAD_DIM, MAX_WIDE_HEAD_DIM = 256, 512
_GROUP_COLUMNS = 4 * PANEL
_DEPTH_STEP = 32
_SLAB_BYTES = 64 << 20


class CLinear(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("inputs", c_int32), ("outputs", c_int32))


class CNorm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("epsilon", c_float))


class Kernels:
    """The kernels for one weight dtype. Activations going in and out are contiguous float32."""

    def __init__(self, dtype: torch.dtype, defines: Sequence[str] = ()) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise KernelsUnavailableError("they support only bfloat16 and float32")
        self.dtype = dtype
        self.pair = 4 // dtype.itemsize
        defines = [f"-DBFLOAT16={int(dtype == torch.bfloat16)}", *defines]
        self.library = load_library("kernels.c", defines)
        if not self.library.may_run():
            self.library = load_library("kernels.c", [*defines, "-DAMX=0"])
        p, i = c_void_p, c_int
        self.library.run_linear.argtypes = (p, p, i, p, i)
        self.library.run_encoder.argtypes = (p, i, i, p, i, i)
        self.library.run_attention.argtypes = (p, p, p, i, i, i, c_float, p, i)
        self.library.run_store.argtypes = (p, i, p, p, i)
        self.library.run_paged_attention.argtypes = (p, i, p, i, p, p, i)
        self.library.run_transformer.argtypes = (p, p, p, p, i, p, p, i, p, i)
        self._slab = torch.empty(0, dtype=dtype)
        self._kept: list[torch.Tensor] = []

    def share_cores(self, threads: int, rest_ratio: int) -> None:
        """From any thread. A call that is running follows it too."""
        self.library.share_cores(threads, rest_ratio)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> CLinear:
        """Copy a linear layer into the kernels' layout. The copy lives as long as this object."""
        outputs, inputs = weight.shape
        extra = -outputs % _GROUP_COLUMNS
        padded = torch.nn.functional.pad(weight.to(self.dtype), (0, -inputs % _DEPTH_STEP, 0, extra))
        panels = padded.view(-1, PANEL, padded.shape[1] // self.pair, self.pair).transpose(1, 2)
        packed = self._allocate(panels.numel()).view(panels.shape).copy_(panels)
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (0, extra))
        return CLinear(packed.data_ptr(), self._keep(bias), inputs, outputs)

    def norm(self, weight: torch.Tensor | None, bias: torch.Tensor | None, epsilon: float) -> CNorm:
        """LayerNorm with a bias, RMSNorm without one, and nothing without a weight."""
        return CNorm(self._keep(weight), self._keep(bias), epsilon)

    def linear(self, layer: CLinear, x: torch.Tensor) -> torch.Tensor:
        x = x.float().contiguous()
        if x.shape[-1] != layer.inputs:
            raise ValueError(f"the layer takes {layer.inputs} inputs, not {x.shape[-1]}")
        out = x.new_empty(*x.shape[:-1], layer.outputs)
        rows, threads = x.numel() // layer.inputs, torch.get_num_threads()
        self.library.run_linear(ctypes.byref(layer), x.data_ptr(), rows, out.data_ptr(), threads)
        return out

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
        """Unmasked self-attention over tensors of shape [batch, tokens, heads, head_dim]."""
        if not q.shape == k.shape == v.shape or q.shape[-1] > MAX_HEAD_DIM:
            raise ValueError(f"unsupported attention shapes {q.shape}, {k.shape}, {v.shape}")
        q, k, v = (x.float().contiguous() for x in (q, k, v))
        out = torch.empty_like(q)
        for *inputs, result in zip(q, k, v, out, strict=True):
            addresses = (x.data_ptr() for x in inputs)
            self.library.run_attention(*addresses, *result.shape, scale, result.data_ptr(), torch.get_num_threads())
        return out

    def _keep(self, values: torch.Tensor | None) -> int | None:
        """The address of a float32 copy that lives as long as this object."""
        if values is None:
            return None
        self._kept.append(values.to(torch.float32, copy=True).contiguous())
        return self._kept[-1].data_ptr()

    def _allocate(self, count: int) -> torch.Tensor:
        """Weights share large slabs, so that huge pages can back them: a decode step streams them all."""
        if count > len(self._slab):
            memory = mmap.mmap(-1, max(_SLAB_BYTES, count * self.dtype.itemsize), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only Linux has them
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._slab = torch.frombuffer(memory, dtype=self.dtype)
            self._kept.append(self._slab)
        taken, self._slab = self._slab[:count], self._slab[count:]
        return taken
