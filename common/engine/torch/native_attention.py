"""Attention over paged KV with the native kernels."""

import ctypes
from array import array
from ctypes import c_int32, c_int64, c_void_p

import torch

from common.engine.torch.span import Span
from common.kernels.native import Kernels
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for


class CBatch(ctypes.Structure):
    """Where the rows of a step lie in the KV pool."""

    _fields_ = (
        *((name, c_void_p) for name in ("kv", "runs", "tables")),
        ("block_stride", c_int64),
        *((name, c_int32) for name in ("run_count", "layer_count", "kv_heads", "head_dim")),
    )

    def __init__(self, kv: torch.Tensor, spans: list[Span], only_picks: bool = False) -> None:
        """With `only_picks`, just the last row of each span that has a sampler."""
        runs, tables, row = array("i"), array("i"), 0
        for span in spans:
            if span.sampler or not only_picks:
                first = span.end - 1 if only_picks else span.start
                for block in range(first // BLOCK_TOKENS, blocks_for(span.end)):
                    start, end = max(first, block * BLOCK_TOKENS), min(span.end, (block + 1) * BLOCK_TOKENS)
                    runs.extend((row + start - span.start, end - start, start, len(tables)))
                tables.extend(span.blocks)
            row += span.end - span.start
        self._arrays = runs, tables
        _, layers, _, heads, _, head_dim = kv.shape
        addresses = kv.data_ptr(), runs.buffer_info()[0], tables.buffer_info()[0]
        super().__init__(*addresses, kv.stride(0), len(runs) // 4, layers, heads, head_dim)


class NativeAttention:
    """As `TorchAttention`, in float32."""

    def __init__(
        self, kernels: Kernels, kv: torch.Tensor, spans: list[Span], bounds: torch.Tensor | None = None
    ) -> None:
        self._library, self._batch, self._bounds = kernels.library, ctypes.byref(CBatch(kv, spans)), bounds

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        keys, values = keys.contiguous(), values.contiguous()
        self._library.run_store(self._batch, layer, keys.data_ptr(), values.data_ptr(), torch.get_num_threads())

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        queries = queries.contiguous()
        out, heads, threads = torch.empty_like(queries), queries.shape[1], torch.get_num_threads()
        bounds = None if self._bounds is None else self._bounds.data_ptr()
        self._library.run_paged_attention(
            self._batch, layer, queries.data_ptr(), heads, bounds, out.data_ptr(), threads
        )
        return out
