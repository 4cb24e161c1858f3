"""Attention over paged KV for the spans of one step, on whichever kernels a node has."""

import torch

from common.device.compute import Compute
from common.engine.torch.native_attention import NativeAttention
from common.engine.torch.span import Span
from common.engine.torch.torch_attention import TorchAttention
from common.engine.torch.triton_attention import TritonAttention

Attention = NativeAttention | TorchAttention | TritonAttention


def attention_for(
    compute: Compute, kv: torch.Tensor, spans: list[Span], bounds: torch.Tensor | None = None
) -> Attention:
    """A row sees the tokens up to its own, or those in its `bounds`: contiguous int32 [rows, (start, stop)]."""
    if compute.kernels:
        return NativeAttention(compute.kernels, kv, spans, bounds)
    return TritonAttention.of(kv, spans, bounds) if compute.uses_triton else TorchAttention(kv, spans, bounds)
