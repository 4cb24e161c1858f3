"""The memory of a node's KV blocks."""

from typing import Protocol

import numpy as np

from common.engine.blocks import BLOCK_TOKENS
from common.engine.compute import Compute
from common.kernels.native import PANEL
from common.transfer.pages import Pages

_ROWS, _PANELS = "rows", "panels"


class KvShape(Protocol):
    layers: int
    kv_heads: int
    head_dim: int


def block_bytes(shape: KvShape, compute: Compute) -> int:
    return shape.layers * 2 * shape.kv_heads * BLOCK_TOKENS * shape.head_dim * compute.dtype.itemsize


class KvPool:
    """A block is one page, [layer][keys, values][kv head][tile], so that it moves in one copy.

    A tile is [token][head_dim] for the torch decoder, and panels (docs/kernels.md) for the native one.
    """

    def __init__(self, blocks: int, shape: KvShape, compute: Compute, shared: bool) -> None:
        layout = _PANELS if compute.kernels else _ROWS
        self.pages = Pages(blocks, block_bytes(shape, compute), compute.device, layout=layout, shared=shared)
        self.tensor = self.pages.data.view(compute.dtype).view(
            blocks, shape.layers, 2, shape.kv_heads, BLOCK_TOKENS, shape.head_dim
        )

    def write(self, block: int, content: memoryview, layout: str) -> None:
        """Store a block from another node, which may have the other kernels."""
        if layout != self.pages.layout:
            content = self._rearranged(content, layout)
        self.pages.write(block, content)

    def _rearranged(self, content: memoryview, layout: str) -> memoryview:
        _, layers, _, heads, tokens, dim = self.tensor.shape
        if layout not in (_ROWS, _PANELS) or dim % PANEL:
            raise ValueError(f"cannot read KV in the layout {layout[:20]!r}")
        pair = 4 // self.tensor.itemsize
        rows = np.arange(tokens * dim).reshape(tokens, dim)
        key_order = rows.reshape(tokens, dim // pair, pair).transpose(1, 0, 2).ravel()
        value_order = rows.reshape(tokens // pair, pair, dim // PANEL, PANEL).transpose(2, 0, 3, 1).ravel()
        source = np.frombuffer(content, f"u{self.tensor.itemsize}").reshape(layers, 2, heads, tokens * dim)
        out = np.empty_like(source)
        for side, order in enumerate((key_order, value_order)):
            out[:, side] = source[:, side][..., order if layout == _ROWS else order.argsort()]
        return out.data
