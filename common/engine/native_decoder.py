"""The decoder as one native call for each step, which keeps Python and the GIL off the token path."""

import ctypes
from array import array
from ctypes import c_float, c_int32, c_void_p

import torch

from common.engine.blocks import BLOCK_TOKENS, blocks_for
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
        *((name, c_void_p) for name in ("norm", "rotations", "kv")),
        *((name, c_int32) for name in ("layer_count", "hidden", "heads", "kv_heads", "head_dim")),
        ("epsilon", c_float),
    )


class NativeDecoder:
    def __init__(
        self, shape: DecoderShape, weights: Weights, kv: torch.Tensor, positions: int, kernels: Kernels
    ) -> None:
        self._kernels, self._kv, self._vocabulary = kernels, kv, shape.vocabulary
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
            kernels.keep(shape.rotations(positions)),
            kv.data_ptr(),
            *(shape.layers, shape.hidden, shape.heads, shape.kv_heads, shape.head_dim, shape.epsilon),
        )

    def __call__(self, x: torch.Tensor, spans: list[Span], picks: list[int]) -> torch.Tensor:
        """As `TorchDecoder`, but it overwrites `x`, which is contiguous float32."""
        runs, tables, picked, row = array("i"), array("i"), array("i", picks), 0
        for span in spans:
            for block in range(span.start // BLOCK_TOKENS, blocks_for(span.end)):
                start, end = max(span.start, block * BLOCK_TOKENS), min(span.end, (block + 1) * BLOCK_TOKENS)
                runs.extend((row, end - start, start, len(tables)))
                row += end - start
            tables.extend(span.blocks)
        logits = torch.empty(len(picks), self._vocabulary)
        self._kernels.library.run_decoder(
            ctypes.byref(self._model),
            *(x.data_ptr(), row),
            *(runs.buffer_info()[0], len(runs) // 4, tables.buffer_info()[0]),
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
