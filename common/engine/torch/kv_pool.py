"""The memory of a node's KV blocks."""

from typing import Any, Protocol

import numpy as np
import torch

from common.device.compute import Compute
from common.device.copies import SideCopy
from common.kernels.native import PANEL
from common.scheduling.blocks import BLOCK_TOKENS
from common.transfer.pages import Pages

_ROWS, _PANELS = "rows", "panels"


class KvShape(Protocol):
    layers: int
    kv_heads: int
    head_dim: int


def block_bytes(shape: KvShape, compute: Compute) -> int:
    return shape.layers * 2 * shape.kv_heads * BLOCK_TOKENS * shape.head_dim * compute.dtype.itemsize


class KvPool(Pages):
    """A block is one page, [layer][keys, values][kv head][tile], so that it moves in one copy.

    A tile is [token][head_dim] for the torch transformer, and panels (docs/internals/kernels.md) for the native one.
    """

    def __init__(self, blocks: int, shape: KvShape, compute: Compute, shared: bool) -> None:
        layout = _PANELS if compute.kernels else _ROWS
        super().__init__(blocks, block_bytes(shape, compute), compute.device, layout=layout, shared=shared)
        self.tensor = self.data.view(compute.dtype).view(
            blocks, shape.layers, 2, shape.kv_heads, BLOCK_TOKENS, shape.head_dim
        )

    def convert_layout(self, pages: list[int], layout: str) -> SideCopy:
        """For blocks from a node with the other kernels."""
        blocks, layers, _, heads, tokens, dim = self.tensor.shape
        if layout not in (_ROWS, _PANELS) or dim % PANEL:
            return super().convert_layout(pages, layout)
        pair = 4 // self.tensor.itemsize
        rows = np.arange(tokens * dim).reshape(tokens, dim)
        key_order = rows.reshape(tokens, dim // pair, pair).transpose(1, 0, 2).ravel()
        value_order = rows.reshape(tokens // pair, pair, dim // PANEL, PANEL).transpose(2, 0, 3, 1).ravel()
        bits = self.data.view(torch.int16 if pair == 2 else torch.int32).view(blocks, layers, 2, heads, tokens * dim)
        tiles: Any = bits.numpy() if bits.is_cpu else bits
        copy = SideCopy(self.device)
        with copy.issuing():
            for side, order in enumerate((key_order, value_order)):
                one_side = tiles[:, :, side]
                one_side[pages] = one_side[pages][..., order if layout == _ROWS else order.argsort()]
        return copy
