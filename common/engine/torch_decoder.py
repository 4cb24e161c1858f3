"""The decoder in plain torch, for any device. It is also the twin that the native one is tested against."""

from itertools import accumulate

import torch
from torch.nn import functional as F

from common.engine.blocks import BLOCK_TOKENS, blocks_for
from common.engine.shape import DecoderShape, LayerWeights, Linear
from common.engine.span import Span
from common.models.weights import Weights


class _Group:
    """Spans of one length, which attend in one call."""

    def __init__(self, spans: list[Span], first_rows: list[int], device: torch.device) -> None:
        steps = torch.arange(spans[0].end - spans[0].start, device=device)
        width = blocks_for(max(span.end for span in spans))
        table = torch.tensor([(span.blocks + [0] * width)[:width] for span in spans], device=device)
        positions = torch.tensor([span.start for span in spans], device=device)[:, None] + steps
        history = torch.arange(max(span.end for span in spans), device=device)
        # Padding repeats a span's own last token: another request's NaN would get through the mask.
        read = torch.minimum(history, positions[:, -1:])
        self.rows = torch.tensor(first_rows, device=device)[:, None] + steps
        self.blocks, self.slots = table.gather(1, read // BLOCK_TOKENS), read % BLOCK_TOKENS
        self.mask = (history <= positions[:, :, None])[:, None]


class TorchDecoder:
    def __init__(self, shape: DecoderShape, weights: Weights, kv: torch.Tensor, positions: int) -> None:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(kv.device, kv.dtype, copy=True)

        def linear(source: Linear) -> Linear:
            return place(source[0]), None if source[1] is None else place(source[1])

        self._shape, self._kv = shape, kv
        self._rotations = place(shape.rotations(positions))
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

    def __call__(self, x: torch.Tensor, spans: list[Span], picks: list[int]) -> torch.Tensor:
        """Run the spans' input rows `x`, storing their KV. Returns float32 logits for the rows in `picks`."""
        shape = self._shape
        places = [(p, span.blocks[p // BLOCK_TOKENS]) for span in spans for p in range(span.start, span.end)]
        positions, blocks = torch.tensor(places, device=x.device).unbind(1)
        slots = positions % BLOCK_TOKENS
        cos, sin = self._rotations[positions, :, None].unbind(1)
        groups = _groups(spans, x.device)
        for layer, kv in zip(self._layers, self._kv.unbind(1), strict=True):
            qkv = F.linear(self._normed(x, layer.attention_norm), *layer.qkv).view(len(x), -1, shape.head_dim)
            q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
            q = _rotated(self._normed(q, layer.q_norm), cos, sin)
            kv[blocks, 0, :, slots] = _rotated(self._normed(k, layer.k_norm), cos, sin)
            kv[blocks, 1, :, slots] = v
            attended = torch.empty_like(q)
            for group in groups:
                keys, values = kv[group.blocks, :, :, group.slots].permute(2, 0, 3, 1, 4)
                attended[group.rows] = F.scaled_dot_product_attention(
                    q[group.rows].transpose(1, 2), keys, values, group.mask, enable_gqa=True
                ).transpose(1, 2)
            x = x + F.linear(attended.flatten(1), *layer.out)
            gate, up = F.linear(self._normed(x, layer.mlp_norm), *layer.gate_up).chunk(2, dim=1)
            x = x + F.linear(F.silu(gate) * up, *layer.down)
        return F.linear(self._normed(x[picks], self._norm), self._head).float()

    def _normed(self, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        return x if weight is None else F.rms_norm(x, weight.shape, weight, self._shape.epsilon)


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


def _groups(spans: list[Span], device: torch.device) -> list[_Group]:
    """Histories in a group are within a factor of two, which bounds the padding."""
    alike: dict[tuple[int, int], tuple[list[Span], list[int]]] = {}
    for span, row in zip(spans, accumulate((s.end - s.start for s in spans), initial=0), strict=False):
        members, first_rows = alike.setdefault((span.end - span.start, span.end.bit_length()), ([], []))
        members.append(span)
        first_rows.append(row)
    return [_Group(members, first_rows, device) for members, first_rows in alike.values()]
