"""A decoder-only model: what goes into its layers, whichever kernels run them."""

from collections.abc import Callable
from itertools import accumulate

import torch

from common.engine.compute import Compute
from common.engine.native_decoder import NativeDecoder
from common.engine.rotary import Rotary
from common.engine.shape import DecoderShape
from common.engine.span import Span
from common.engine.torch_decoder import TorchDecoder
from common.models.weights import Weights


class DenseModel:
    def __init__(self, shape: DecoderShape, weights: Weights, kv: torch.Tensor, compute: Compute) -> None:
        self._shape, self._compute = shape, compute
        self._embedding = shape.read_embedding(weights).to(compute.device, compute.dtype, copy=True)
        self._rotary = Rotary(shape.config, shape.head_dim, compute.device)
        self._decoder: Callable[[torch.Tensor, torch.Tensor, torch.Tensor, list[Span], list[int]], torch.Tensor] = (
            NativeDecoder(shape, weights, kv, compute.kernels) if compute.kernels else TorchDecoder(shape, weights, kv)
        )

    def __call__(self, spans: list[Span]) -> torch.Tensor:
        ids = [token for span in spans for token in span.tokens[span.start : span.end]]
        x = self._embedding[torch.tensor(ids, device=self._compute.device)].to(self._compute.activation_dtype)
        levels = self._shape.deepstack_levels if any(span.media for span in spans) else 0
        deepstack = x.new_zeros(levels, *x.shape)
        ends = list(accumulate(span.end - span.start for span in spans))
        for span, end in zip(spans, ends, strict=True):
            for position, rows in span.media:
                first, by_level = end - (span.end - position), rows.view(len(rows), 1 + levels, -1).transpose(0, 1)
                x[first : first + len(rows)] = by_level[0]
                deepstack[:, first : first + len(rows)] = by_level[1:]
        picks = [end - 1 for span, end in zip(spans, ends, strict=True) if span.sampler]
        return self._decoder(x, self._rotary(spans), deepstack, spans, picks)
