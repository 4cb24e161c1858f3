"""The transformer in plain torch, for any device. It is also the twin that the native one is tested against."""

from collections.abc import Sequence

import torch
from torch.nn import functional as F

from common.device.compute import Compute
from common.engine.torch.attention import Attention
from common.engine.torch.shape import LayerWeights, Linear, TransformerShape
from common.models.weights import Weights


class TorchTransformer:
    def __init__(self, shape: TransformerShape, weights: Weights, compute: Compute) -> None:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(compute.device, compute.dtype, copy=True)

        def linear(source: Linear) -> Linear:
            return place(source[0]), None if source[1] is None else place(source[1])

        self._shape = shape
        self._norm, self._head = place(shape.read_norm(weights)), place(shape.read_head(weights))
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
        """Run the input rows `x`, storing their KV. Returns float32 logits for the rows in `picks`.

        `deepstack[n]` is added to the output of layer n.
        """
        shape = self._shape
        cos, sin = rotations[:, :, None].to(x.dtype).unbind(1)
        for index, layer in enumerate(self._layers):
            qkv = F.linear(self._normed(x, layer.attention_norm), *layer.qkv).view(len(x), -1, shape.head_dim)
            q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
            attention.store(index, _rotated(self._normed(k, layer.k_norm), cos, sin), v)
            attended = attention.attend(index, _rotated(self._normed(q, layer.q_norm), cos, sin))
            x = x + F.linear(attended.flatten(1), *layer.out)
            gate, up = F.linear(self._normed(x, layer.mlp_norm), *layer.gate_up).chunk(2, dim=1)
            x = x + F.linear(F.silu(gate) * up, *layer.down)
            if index < len(deepstack):
                x = x + deepstack[index]
        return F.linear(self._normed(x[picks], self._norm), self._head).float()

    def _normed(self, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        return x if weight is None else F.rms_norm(x, weight.shape, weight, self._shape.epsilon)


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)
