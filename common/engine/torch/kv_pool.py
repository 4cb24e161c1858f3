"""The memory of a node's KV blocks."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from common.device.compute import Compute
from common.device.copies import SideCopy
from common.kernels.native import PANEL
from common.scheduling.blocks import BLOCK_TOKENS
from common.transfer.pages import Pages

_ROWS, _PANELS = "rows", "panels"
_MOST_STATE_BLOCKS, _ALIGNMENT = 1024, 64  # for a model with little or no KV


class KvShape(NamedTuple):
    """Layers whose KV has one form."""

    layers: int
    kv_heads: int
    head_dim: int

    def block_bytes(self, dtype: torch.dtype) -> int:
        return self.layers * 2 * self.kv_heads * BLOCK_TOKENS * self.head_dim * dtype.itemsize


class BlockLayout(NamedTuple):
    """What a model keeps for a block of tokens, and for a whole sequence."""

    shapes: list[KvShape]
    state_bytes: int = 0
    """Of its recurrent layers. The state lies in whole blocks."""

    def block_bytes(self, dtype: torch.dtype) -> int:
        least = _ALIGNMENT * math.ceil(self.state_bytes / _MOST_STATE_BLOCKS / _ALIGNMENT)
        return max(least, sum(shape.block_bytes(dtype) for shape in self.shapes))

    def state_blocks(self, dtype: torch.dtype) -> int:
        return math.ceil(self.state_bytes / self.block_bytes(dtype))


def tile_layout(compute: Compute) -> str:
    return _PANELS if compute.kernels else _ROWS


class KvPool(Pages):
    """A block is one page, so that it moves in one copy: for each shape, [layer][keys, values][kv head][tile].

    A tile is [token][head_dim] for the torch transformer, and panels (docs/internals/kernels.md) for the native one.
    """

    def __init__(self, blocks: int, layout: BlockLayout, compute: Compute, shared: bool) -> None:
        dtype = compute.dtype
        super().__init__(blocks, layout.block_bytes(dtype), compute.device, layout=tile_layout(compute), shared=shared)
        edges = accumulate((shape.block_bytes(dtype) for shape in layout.shapes), initial=0)
        self.tensors = [
            self.data[:, start:end].view(dtype).view(blocks, layers, 2, heads, BLOCK_TOKENS, head_dim)
            for (layers, heads, head_dim), (start, end) in zip(layout.shapes, pairwise(edges), strict=True)
        ]

    def convert_layout(self, pages: list[int], layout: str) -> SideCopy:
        """For blocks from a node with the other kernels."""
        if layout not in (_ROWS, _PANELS) or any(tensor.shape[-1] % PANEL for tensor in self.tensors):
            return super().convert_layout(pages, layout)
        copy = SideCopy(self.device)
        with copy.issuing():
            for tensor in self.tensors:
                _convert_tiles(tensor, pages, layout)
        return copy


def _convert_tiles(tensor: torch.Tensor, pages: list[int], layout: str) -> None:
    (tokens, dim), pair = tensor.shape[-2:], 4 // tensor.itemsize
    rows = np.arange(tokens * dim).reshape(tokens, dim)
    key_order = rows.reshape(tokens, dim // pair, pair).transpose(1, 0, 2).ravel()
    value_order = rows.reshape(tokens // pair, pair, dim // PANEL, PANEL).transpose(2, 0, 3, 1).ravel()
    bits = tensor.view(torch.int16 if pair == 2 else torch.int32).flatten(-2)
    tiles: Any = bits.numpy() if bits.is_cpu else bits
    for side, order in enumerate((key_order, value_order)):
        one_side = tiles[:, :, side]
        one_side[pages] = one_side[pages][..., order if layout == _ROWS else order.argsort()]
