"""A decoder-only model: what goes into its layers, whichever kernels run them."""

from itertools import accumulate

import torch

from common.device.compute import Compute
from common.device.copies import upload, upload_integers
from common.engine.torch.attention import Attention, attention_for
from common.engine.torch.native_transformer import NativeTransformer
from common.engine.torch.rotary import Rotary, span_positions
from common.engine.torch.shape import TransformerShape
from common.engine.torch.span import Span
from common.engine.torch.torch_transformer import TorchTransformer
from common.models.weights import Weights


class DenseModel:
    def __init__(self, shape: TransformerShape, weights: Weights, compute: Compute) -> None:
        self._shape, self._compute = shape, compute
        table, kernels = shape.read_embedding(weights), compute.kernels
        self._embedding = kernels.table(table) if kernels else table.to(compute.device, compute.dtype, copy=True)
        self._rotary = Rotary(shape.config, shape.head_dim, compute.device)
        self._transformer = (
            NativeTransformer(shape, weights, compute.kernels)
            if compute.kernels
            else TorchTransformer(shape, weights, compute, self._embedding)
        )

    def __call__(self, spans: list[Span], kv: torch.Tensor) -> torch.Tensor:
        ids = [token for span in spans for token in span.tokens[span.start : span.end]]
        x = self._embedding[upload_integers(ids, kv.device)].to(self._compute.activation_dtype)
        levels = self._shape.deepstack_levels if any(span.media for span in spans) else 0
        deepstack = x.new_zeros(levels, *x.shape)
        ends = list(accumulate(span.end - span.start for span in spans))
        for span, end in zip(spans, ends, strict=True):
            for position, rows in span.media:
                first, by_level = end - (span.end - position), rows.view(len(rows), 1 + levels, -1).transpose(0, 1)
                x[first : first + len(rows)] = by_level[0]
                deepstack[:, first : first + len(rows)] = by_level[1:]
        rotations = self._rotary(upload(span_positions(spans), kv.device))
        if isinstance(self._transformer, NativeTransformer):
            return self._transformer(x, rotations, deepstack, kv, spans)
        picks = [end - 1 for span, end in zip(spans, ends, strict=True) if span.sampler]
        attention = attention_for(self._compute, kv, spans)
        return self._transformer(x, rotations, deepstack, attention, upload_integers(picks, kv.device))

    def decode(self, tokens: torch.Tensor, positions: torch.Tensor, attention: Attention) -> torch.Tensor:
        """One token for each sequence. It reads nothing from the host, so it can be captured."""
        assert isinstance(self._transformer, TorchTransformer)
        rotations = self._rotary(positions.float()[:, None].expand(-1, 3))
        return self._transformer(self._embedding[tokens], rotations, [], attention, slice(None))
