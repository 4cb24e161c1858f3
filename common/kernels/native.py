"""The Python face of kernels.c: weight packing and the calls that towers make."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int32, c_void_p
from functools import partial

import torch
from torch.nn.functional import pad

from common.kernels.build import KernelsUnavailableError, load_library
from common.kernels.int8 import MIXED, Int8
from common.kernels.store import WeightStore

PANEL = 16
MAX_HEAD_DIM, MAX_WIDE_HEAD_DIM = 256, 512
_GROUP_COLUMNS = 4 * PANEL
_DEPTH_STEP = 32
_QUANTIZED_AT_ONCE = 1024  # outputs, whose float32 copies then stay small


class CLinear(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), *((n, c_int32) for n in ("inputs", "outputs", "is_int8")))


class CNorm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("epsilon", c_float))


class Kernels:
    """The kernels for one weight dtype. Activations going in and out are contiguous float32."""

    def __init__(self, dtype: torch.dtype, defines: Sequence[str] = (), int8: Int8 | None = None) -> None:
        if dtype not in (torch.bfloat16, torch.float32):
            raise KernelsUnavailableError("they support only bfloat16 and float32")
        self.dtype, self._int8 = dtype, int8
        self.pair = 4 // dtype.itemsize
        defines = [f"-DBFLOAT16={int(dtype == torch.bfloat16)}", *defines]
        if int8 and int8.scale_depth != MIXED:
            defines.append(f"-DSCALE_DEPTH={int8.scale_depth}")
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
        self.store = WeightStore()
        self._kept: list[torch.Tensor] = []

    def share_cores(self, threads: int, rest_ratio: int) -> None:
        """From any thread. A call that is running follows it too."""
        self.library.share_cores(threads, rest_ratio)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, may_quantize: bool = True) -> CLinear:
        """Copy a linear layer into the kernels' layout. The copy lives as long as this object."""
        (outputs, inputs), int8 = weight.shape, self._int8
        extra, is_int8 = -outputs % _GROUP_COLUMNS, False
        if int8 and may_quantize and int8.takes(weight):
            depth, is_int8 = inputs + -inputs % MIXED, True
            column_bytes, fill = depth + 4 * -(-depth // int8.scale_depth), partial(self._fill_int8, int8, weight)
        else:
            column_bytes, fill = (inputs + -inputs % _DEPTH_STEP) * self.dtype.itemsize, partial(self._fill, weight)
        self._kept.append(packed := self.store.take((outputs + extra) * column_bytes, fill))
        if bias is not None:
            bias = pad(bias, (0, extra))
        return CLinear(packed.data_ptr(), self._keep(bias), inputs, outputs, is_int8)

    def table(self, values: torch.Tensor) -> torch.Tensor:
        """A copy beside the packed weights. From a file, only the rows that are read take memory."""
        taken = self.store.take(
            values.numel() * self.dtype.itemsize, lambda to: to.view(self.dtype).copy_(values.flatten())
        )
        return taken.view(self.dtype).view(values.shape)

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

    def _fill(self, weight: torch.Tensor, packed: torch.Tensor) -> None:
        padded = pad(weight.to(self.dtype), (0, -weight.shape[1] % _DEPTH_STEP, 0, -len(weight) % _GROUP_COLUMNS))
        panels = padded.view(-1, PANEL, padded.shape[1] // self.pair, self.pair).transpose(1, 2)
        packed.view(self.dtype).view(panels.shape).copy_(panels)

    def _fill_int8(self, int8: Int8, weight: torch.Tensor, packed: torch.Tensor) -> None:
        depth, at = weight.shape[1] + -weight.shape[1] % MIXED, 0
        for rows in weight.split(_QUANTIZED_AT_ONCE):
            levels, scales = int8.quantize_weight(pad(rows, (0, 0, 0, -len(rows) % _GROUP_COLUMNS)))
            as_bytes = (levels + self.library.weight_offset()).to(torch.int16).to(torch.uint8).flatten(1)[:, :depth]
            panels = as_bytes.reshape(-1, PANEL, depth // 4, 4).transpose(1, 2).flatten(1)
            scale_bytes = scales.view(len(panels), PANEL, -1).permute(2, 0, 1).contiguous().view(torch.uint8)
            runs = zip(panels.split(PANEL * int8.scale_depth, dim=1), scale_bytes, strict=True)
            part = torch.cat([each for run in runs for each in run], dim=1).flatten()
            packed[at : at + len(part)] = part
            at += len(part)
