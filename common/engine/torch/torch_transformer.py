"""The transformer in plain torch, for any device. It is also the twin that the native one is tested against."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from common.device.compute import Compute
from common.engine.torch.attention import Attention
from common.engine.torch.shape import LayerWeights, Linear, TransformerShape
from common.engine.torch.triton_attention import TritonAttention
from common.models.weights import Weights


class TorchTransformer:
    def __init__(self, shape: TransformerShape, weights: Weights, compute: Compute, embedding: torch.Tensor) -> None:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(compute.device, compute.dtype, copy=True)

        def linear(source: Linear) -> Linear:
            weight = compute.int8.rounded_weight(source[0]) if compute.int8 else place(source[0])
            return weight, None if source[1] is None else place(source[1])

        self._shape, self._uses_triton, head = shape, compute.uses_triton, shape.read_head(weights)
        self._norm, self._int8 = place(shape.read_norm(weights)), compute.int8
        self._product = compute.int8.linear if compute.int8 else F.linear
        is_shared = head is None and not compute.int8
        self._head = embedding if is_shared else linear((embedding if head is None else head, None))[0]
        self._layers = [
            LayerWeights(
                qkv=linear(layer.qkv),
                out=linear(layer.out),
                gate_up=linear(layer.gate_up),
                down=linear(layer.down),
                attention_norm=place(layer.attention_norm),
                mlp_norm=place(layer.mlp_norm),
                q_norm=None if layer.q_norm is None else place(layer.q_norm),
                k_norm=None if layer.k_norm is None else place(layer.k_norm),
            )
            for layer in shape.read_layers(weights)
        ]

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
            qkv = self._product(self._normed(x, layer.attention_norm), *layer.qkv).view(
                len(x), -1, self._shape.head_dim
            )
            queries = self._rotate_and_store(index, qkv, rotations, attention)
            self._add_product(x, attention.attend(index, queries).flatten(1), layer.out)
            self._add_product(
                x, self._gated(self._product(self._normed(x, layer.mlp_norm), *layer.gate_up)), layer.down
            )
            if index < len(deepstack):
                x += deepstack[index]
        return self._product(self._normed(x[picks], self._norm), self._head, None).float()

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

    def _add_product(self, x: torch.Tensor, inputs: torch.Tensor, linear: Linear) -> None:
        if self._int8 or linear[1] is not None:
            x += self._product(inputs, *linear)
        else:
            x.addmm_(inputs, linear[0].T)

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
