"""The transformer in plain torch, for any device. It is also the twin that the native one is tested against."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional as F

from common.device.compute import Compute
from common.engine.torch.attention import Attention
from common.engine.torch.shape import LayerWeights, Linear, TransformerShape
from common.engine.torch.triton_attention import TritonAttention
from common.models.weights import Weights


def _placed(tensor: torch.Tensor, compute: Compute) -> torch.Tensor:
    return tensor.to(compute.device, compute.dtype, copy=True)


class _Linear:
    def __init__(self, source: Linear, compute: Compute, may_quantize: bool = True) -> None:
        weight, bias = source
        self._int8 = compute.int8 if may_quantize and compute.int8 and compute.int8.takes(weight) else None
        self._weight = self._int8.rounded_weight(weight) if self._int8 else _placed(weight, compute)
        self._bias = None if bias is None else _placed(bias, compute)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return (self._int8.linear if self._int8 else F.linear)(x, self._weight, self._bias)

    def add_to(self, sums: torch.Tensor, x: torch.Tensor) -> None:
        if self._int8 or self._bias is not None:
            sums += self(x)
        else:
            sums.addmm_(x, self._weight.T)


class _Layer:
    def __init__(self, source: LayerWeights, compute: Compute, quantizes_mlp: bool) -> None:
        self.qkv, self.out = _Linear(source.qkv, compute), _Linear(source.out, compute)
        self.gate_up, self.down = (_Linear(each, compute, quantizes_mlp) for each in (source.gate_up, source.down))
        norms = source.attention_norm, source.mlp_norm, source.q_norm, source.k_norm
        self.attention_norm, self.mlp_norm, self.q_norm, self.k_norm = (
            None if norm is None else _placed(norm, compute) for norm in norms
        )


class TorchTransformer:
    def __init__(self, shape: TransformerShape, weights: Weights, compute: Compute, embedding: torch.Tensor) -> None:
        self._shape, self._uses_triton = shape, compute.uses_triton
        self._norm, head = _placed(shape.read_norm(weights), compute), shape.read_head(weights)
        self._head: Callable[[torch.Tensor], torch.Tensor] = partial(F.linear, weight=embedding)
        if head is not None or compute.int8:
            self._head = _Linear((embedding if head is None else head, None), compute)
        layers = enumerate(shape.read_layers(weights))
        self._layers = [_Layer(layer, compute, shape.quantizes_mlp(index)) for index, layer in layers]

    def __call__(
        self,
        x: torch.Tensor,
        rotations: torch.Tensor,
        deepstack: torch.Tensor | Sequence[torch.Tensor],
        attention: Attention,
        picks: torch.Tensor | slice,
    ) -> torch.Tensor:
        """Run the input rows `x`, in place, and store their KV. Returns float32 logits for those in `picks`.

        `deepstack[n]` is added to the output of layer n.
        """
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(self._normed(x, layer.attention_norm)).view(len(x), -1, self._shape.head_dim)
            queries = self._rotate_and_store(index, qkv, rotations, attention)
            layer.out.add_to(x, attention.attend(index, queries).flatten(1))
            layer.down.add_to(x, self._gated(layer.gate_up(self._normed(x, layer.mlp_norm))))
            if index < len(deepstack):
                x += deepstack[index]
        return self._head(self._normed(x[picks], self._norm)).float()

    def _rotate_and_store(
        self, index: int, qkv: torch.Tensor, rotations: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        """Returns the queries."""
        shape, layer = self._shape, self._layers[index]
        if isinstance(attention, TritonAttention):
            return attention.rotate_and_store(index, qkv, rotations, (layer.q_norm, layer.k_norm), shape.epsilon)
        cos, sin = rotations[:, :, None].to(qkv.dtype).unbind(1)
        q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        attention.store(index, _rotated(self._normed(k, layer.k_norm), cos, sin), v)
        return _rotated(self._normed(q, layer.q_norm), cos, sin)

    def _gated(self, gate_up: torch.Tensor) -> torch.Tensor:
        if self._uses_triton:
            from common.kernels.triton.layer import gated

            return gated(gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate) * up

    def _normed(self, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        return x if weight is None else F.rms_norm(x, weight.shape, weight, self._shape.epsilon)


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
