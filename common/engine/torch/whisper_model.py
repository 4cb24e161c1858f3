"""Whisper's decoder.

A sequence begins with the audio: its first blocks hold the cross-attention KV, one token for each row of the
embedding, and the text starts in the next block. Chunking, the prefix cache and the hand-off need know nothing of it.
"""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch.nn import functional as F

from common.device.compute import Compute
from common.device.copies import upload
from common.engine.torch.attention import attention_for
from common.engine.torch.span import Span
from common.models.weights import Weights
from common.models.whisper_shape import WhisperShape
from common.scheduling.blocks import blocks_for

_Function = Callable[[torch.Tensor], torch.Tensor]


class _Reader:
    """Turns named weights into functions."""

    def __init__(self, weights: Weights, compute: Compute, prefix: str) -> None:
        self._weights, self._compute, self._prefix = weights, compute, prefix

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        source = self._weights.get(self._prefix + name, shape)
        return source.to(self._compute.device, self._compute.activation_dtype, copy=True)

    def norm(self, name: str, width: int) -> _Function:
        weight, bias = self.tensor(f"{name}.weight", width), self.tensor(f"{name}.bias", width)
        return partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias)

    def linear(self, names: list[str], inputs: int, outputs: int) -> _Function:
        """Several layers as one. Keys have no bias."""
        weight = torch.cat([self.tensor(f"{name}.weight", outputs, inputs) for name in names])
        biases = [weight.new_zeros(outputs) if "k_proj" in n else self.tensor(f"{n}.bias", outputs) for n in names]
        return self.product(weight, torch.cat(biases))

    def product(self, weight: torch.Tensor, bias: torch.Tensor | None) -> _Function:
        if kernels := self._compute.kernels:
            return partial(kernels.linear, kernels.pack(weight, bias))
        if (int8 := self._compute.int8) and int8.takes(weight):
            return partial(int8.linear, weight=int8.rounded_weight(weight), bias=bias)
        return partial(F.linear, weight=weight, bias=bias)


class _Layer:
    def __init__(self, read: _Reader, name: str, shape: WhisperShape) -> None:
        def attention(block: str, *parts: str) -> _Function:
            return read.linear([f"{name}.{block}.{part}_proj" for part in parts], shape.hidden, shape.hidden)

        self.self_norm = read.norm(f"{name}.self_attn_layer_norm", shape.hidden)
        self.self_qkv, self.self_out = attention("self_attn", "q", "k", "v"), attention("self_attn", "out")
        self.cross_norm = read.norm(f"{name}.encoder_attn_layer_norm", shape.hidden)
        self.cross_q, self.cross_kv = attention("encoder_attn", "q"), attention("encoder_attn", "k", "v")
        self.cross_out = attention("encoder_attn", "out")
        self.mlp_norm = read.norm(f"{name}.final_layer_norm", shape.hidden)
        self.up = read.linear([f"{name}.fc1"], shape.hidden, shape.inner)
        self.down = read.linear([f"{name}.fc2"], shape.inner, shape.hidden)


class WhisperModel:
    def __init__(self, shape: WhisperShape, weights: Weights, compute: Compute) -> None:
        read = _Reader(weights, compute, weights.prefix("decoder", "embed_tokens.weight"))
        self._shape, self._compute = shape, compute
        self._embedding = read.tensor("embed_tokens.weight", shape.vocabulary, shape.hidden)
        self._positions = read.tensor("embed_positions.weight", shape.context - shape.text_start, shape.hidden)
        self._layers = [_Layer(read, f"layers.{index}", shape) for index in range(shape.layers)]
        self._norm = read.norm("layer_norm", shape.hidden)
        head = self._embedding
        if "proj_out.weight" in weights and not head.equal(own := weights.get("proj_out.weight", head.shape).to(head)):
            head = own.clone()
        self._head = read.product(head, None)

    def __call__(self, spans: list[Span], kv: torch.Tensor) -> torch.Tensor:
        self._store_audio(spans, kv)
        first = self._shape.text_start
        spans = [replace(span, start=max(span.start, first)) for span in spans if span.end > first]
        return self._decode(spans, kv) if spans else self._embedding.new_empty(0, self._shape.vocabulary).float()

    def _store_audio(self, spans: list[Span], kv: torch.Tensor) -> None:
        runs = [(replace(span, start=at, end=at + len(rows)), rows) for span in spans for at, rows in span.media]
        if runs:
            attention = attention_for(self._compute, kv, [span for span, _ in runs])
            audio = torch.cat([rows for _, rows in runs]).to(self._embedding)
            for index, layer in enumerate(self._layers):
                attention.store(index, *self._heads(layer.cross_kv(audio)))

    def _decode(self, spans: list[Span], kv: torch.Tensor) -> torch.Tensor:
        first, device = self._shape.text_start, self._embedding.device
        places = [(span.tokens[p], p - first) for span in spans for p in range(span.start, span.end)]
        tokens, positions = upload(torch.tensor(places), device).unbind(1)
        x = self._embedding[tokens] + self._positions[positions]
        audio_rows = torch.tensor([(0, self._shape.audio_rows)] * len(x), dtype=torch.int32)
        to_audio = attention_for(self._compute, kv, spans, upload(audio_rows, kv.device))
        to_text = attention_for(
            self._compute,
            kv,
            [replace(s, start=s.start - first, end=s.end - first, blocks=s.blocks[blocks_for(first) :]) for s in spans],
        )
        for index, layer in enumerate(self._layers):
            queries, keys, values = self._heads(layer.self_qkv(layer.self_norm(x)))
            to_text.store(index, keys, values)
            x += layer.self_out(to_text.attend(index, queries).flatten(1))
            x += layer.cross_out(to_audio.attend(index, *self._heads(layer.cross_q(layer.cross_norm(x)))).flatten(1))
            x += layer.down(F.gelu(layer.up(layer.mlp_norm(x))))
        last_rows = torch.tensor([span.end - span.start for span in spans]).cumsum(0) - 1
        picks = last_rows[[span.sampler is not None for span in spans]]
        return self._head(self._norm(x[upload(picks, device)])).float()

    def _heads(self, projected: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return projected.view(len(projected), -1, self._shape.kv_heads, self._shape.head_dim).unbind(1)
