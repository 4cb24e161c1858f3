"""The decoder as one native call for each step, which keeps Python and the GIL off the token path."""

import ctypes
from array import array
from ctypes import c_float, c_int32, c_void_p

import torch

from common.engine.native_attention import CBatch
from common.engine.shape import DecoderShape, Linear
from common.engine.span import Span
from common.kernels.native import PANEL, CLinear, Kernels
from common.models.weights import Weights


class _CLayer(ctypes.Structure):
    _fields_ = (
        *((name, CLinear) for name in ("qkv", "out", "gate_up", "down")),
        *((name, c_void_p) for name in ("attention_norm", "mlp_norm", "q_norm", "k_norm")),
    )


class _CDecoder(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_CLayer)),
        ("head", CLinear),
        ("norm", c_void_p),
        *((name, c_int32) for name in ("hidden", "heads")),
        ("epsilon", c_float),
    )


class NativeDecoder:
    def __init__(self, shape: DecoderShape, weights: Weights, kernels: Kernels) -> None:
        self._kernels, self._vocabulary = kernels, shape.vocabulary
        layers = [
            _CLayer(
                kernels.pack(*layer.qkv),
                kernels.pack(*layer.out),
                kernels.pack(*_interleaved(layer.gate_up)),
                kernels.pack(*layer.down),
                *map(kernels.keep, (layer.attention_norm, layer.mlp_norm, layer.q_norm, layer.k_norm)),
            )
            for layer in shape.read_layers(weights)
        ]
        self._model = _CDecoder(
            (_CLayer * len(layers))(*layers),
            kernels.pack(shape.read_head(weights), None),
            kernels.keep(shape.read_norm(weights)),
            *(shape.hidden, shape.heads, shape.epsilon),
        )

    def __call__(
        self,
        x: torch.Tensor,
        rotations: torch.Tensor,
        deepstack: torch.Tensor,
        kv: torch.Tensor,
        spans: list[Span],
        picks: list[int],
    ) -> torch.Tensor:
        """As `TorchDecoder`, but it overwrites `x`. `x`, `rotations` and `deepstack` are contiguous float32."""
        logits, picked = torch.empty(len(picks), self._vocabulary), array("i", picks)
        self._kernels.library.run_decoder(
            *(ctypes.byref(self._model), ctypes.byref(CBatch(kv, spans))),
            *(x.data_ptr(), len(x), rotations.data_ptr(), deepstack.data_ptr(), len(deepstack)),
            *(picked.buffer_info()[0], len(picks), logits.data_ptr()),
            torch.get_num_threads(),
        )
        return logits


def _interleaved(gate_up: Linear) -> Linear:
    """Alternate panels of gate and up, so that one tile holds both operands of SwiGLU."""

    def weave(tensor: torch.Tensor) -> torch.Tensor:
        halves = tensor.view(2, len(tensor) // 2, -1)
        halves = torch.nn.functional.pad(halves, (0, 0, 0, -halves.shape[1] % (2 * PANEL)))
        return halves.view(2, -1, PANEL, halves.shape[2]).transpose(0, 1).reshape(-1, *tensor.shape[1:])

    weight, bias = gate_up
    return weave(weight), None if bias is None else weave(bias)
