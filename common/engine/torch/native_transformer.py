"""The transformer as one native call for each step, which keeps Python and the GIL off the token path."""

import ctypes
from ctypes import c_int32

import torch

from common.engine.torch.native_attention import CBatch
from common.engine.torch.shape import Linear, TransformerShape
from common.engine.torch.span import Span
from common.kernels.native import PANEL, CLinear, CNorm, Kernels
from common.models.weights import Weights


class _CLayer(ctypes.Structure):
    _fields_ = (
        *((name, CLinear) for name in ("qkv", "out", "gate_up", "down")),
        *((name, CNorm) for name in ("attention_norm", "mlp_norm", "q_norm", "k_norm")),
    )


class _CTransformer(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_CLayer)),
        ("head", CLinear),
        ("norm", CNorm),
        *((name, c_int32) for name in ("hidden", "heads")),
    )


class NativeTransformer:
    def __init__(self, shape: TransformerShape, weights: Weights, kernels: Kernels) -> None:
        def norm(weight: torch.Tensor | None) -> CNorm:
            return kernels.norm(weight, None, shape.epsilon)

        self._kernels, self._vocabulary = kernels, shape.vocabulary
        layers = [
            _CLayer(
                kernels.pack(*layer.qkv),
                kernels.pack(*layer.out),
                kernels.pack(*_interleaved(layer.gate_up), shape.quantizes_mlp(index)),
                kernels.pack(_padded(layer.down[0]), layer.down[1], shape.quantizes_mlp(index)),
                *map(norm, (layer.attention_norm, layer.mlp_norm, layer.q_norm, layer.k_norm)),
            )
            for index, layer in enumerate(shape.read_layers(weights.outlines() if kernels.store.is_filled else weights))
        ]
        head = shape.read_head(weights)
        self._model = _CTransformer(
            (_CLayer * len(layers))(*layers),
            kernels.pack(shape.read_embedding(weights) if head is None else head, None),
            norm(shape.read_norm(weights)),
            *(shape.hidden, shape.heads),
        )

    def __call__(
        self,
        x: torch.Tensor,
        rotations: torch.Tensor,
        deepstack: torch.Tensor,
        kv: torch.Tensor,
        spans: list[Span],
    ) -> torch.Tensor:
        """As `TorchTransformer`, for the spans with a sampler. It overwrites `x`. Inputs are contiguous float32."""
        picked = CBatch(kv, spans, only_picks=True)
        logits = torch.empty(picked.run_count, self._vocabulary)
        self._kernels.library.run_transformer(
            *map(ctypes.byref, (self._model, CBatch(kv, spans), picked)),
            *(x.data_ptr(), len(x), rotations.data_ptr(), deepstack.data_ptr(), len(deepstack)),
            *(logits.data_ptr(), torch.get_num_threads()),
        )
        return logits


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    """The MLP's inner width, here the last axis, becomes a whole number of tasks."""
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % (2 * PANEL)))


def _interleaved(gate_up: Linear) -> Linear:
    """Alternate panels of gate and up, so that one tile holds both operands of SwiGLU."""

    def weave(tensor: torch.Tensor) -> torch.Tensor:
        halves = _padded(tensor.view(2, len(tensor) // 2, -1).mT).mT
        return halves.reshape(2, -1, PANEL, halves.shape[2]).transpose(0, 1).reshape(-1, *tensor.shape[1:])

    weight, bias = gate_up
    return weave(weight), None if bias is None else weave(bias)
