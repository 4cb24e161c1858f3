"""Attention over paged KV with the Triton kernel. A step's layout is one array, so that a CUDA graph can reuse it."""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from common.device.copies import upload
from common.engine.torch.span import Span
from common.scheduling.blocks import BLOCK_TOKENS

_TILE_TOKENS = 64
_MIN_DOT = 16
_PROGRAMS = 256  # about two for each multiprocessor. A smaller batch splits its histories to get there.
_MAX_SPLITS = 16
_KEY_BYTES = 16 << 10  # of keys in one round of the kernel, which several stages must find room for


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for pointers that are not aligned to 16 bytes."""
    return count + -count % 4


def pack_layout(spans: list[Span]) -> tuple[NDArray[np.int32], int, int]:
    """Each row's block, each row's slot, the tiles and the block tables; then the number of rows and of tiles."""
    blocks: list[int] = []
    slots: list[int] = []
    tiles: list[int] = []
    tables: list[int] = []
    for span in spans:
        for start in range(span.start, span.end, _TILE_TOKENS):
            tiles += len(slots) + start - span.start, min(_TILE_TOKENS, span.end - start), start, len(tables)
        blocks += (span.blocks[position // BLOCK_TOKENS] for position in range(span.start, span.end))
        slots += (position % BLOCK_TOKENS for position in range(span.start, span.end))
        tables += span.blocks
    padding = [0] * (_aligned(len(slots)) - len(slots))
    return np.array(blocks + padding + slots + padding + tiles + tables, np.int32), len(slots), len(tiles) // 4


def layout_capacity(batch: int, blocks: int) -> int:
    """The longest layout of a decode step in which each sequence has at most that many blocks."""
    return 2 * _aligned(batch) + batch * (4 + blocks)


class TritonAttention:
    """As `TorchAttention`."""

    def __init__(
        self, kv: torch.Tensor, layout: torch.Tensor, rows: int, tiles: int, bounds: torch.Tensor | None = None
    ) -> None:
        self._kv, self._rows, self._tile_count, self._bounds = kv, rows, tiles, bounds
        edge = _aligned(rows)
        self._blocks, self._slots = layout[:rows].long(), layout[edge : edge + rows].long()
        self._tiles, self._tables = layout[2 * edge :], layout[2 * edge + 4 * tiles :]

    @classmethod
    def of(cls, kv: torch.Tensor, spans: list[Span], bounds: torch.Tensor | None = None) -> Self:
        layout, rows, tiles = pack_layout(spans)
        return cls(kv, upload(torch.from_numpy(layout), kv.device), rows, tiles, bounds)

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._kv[self._blocks, layer, 0, :, self._slots] = keys
        self._kv[self._blocks, layer, 1, :, self._slots] = values

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        from common.kernels.paged import attend_paged

        queries, kv_heads = queries.contiguous(), self._kv.shape[3]
        is_decode = self._rows == self._tile_count
        splits = min(_MAX_SPLITS, max(1, _PROGRAMS // (self._rows * kv_heads))) if is_decode else 1
        out = queries.new_empty(splits, *queries.shape, dtype=torch.float32 if splits > 1 else queries.dtype)
        log_sums = queries.new_empty(out.shape[:-1], dtype=torch.float32)
        constants = kernel_constants(queries.shape[1], kv_heads, queries.shape[2], queries.itemsize, is_decode)
        attend_paged[self._tile_count, kv_heads * constants["BANDS"], splits](
            *(queries, self._kv[:, layer], out, log_sums, self._tiles, self._tables, self._bounds),
            *(queries.stride(0), self._kv.stride(0), self._rows, queries.shape[2] ** -0.5),
            **constants,
        )
        return out[0] if splits == 1 else (log_sums.softmax(0)[..., None] * out).sum(0).to(queries.dtype)


def kernel_constants(heads: int, kv_heads: int, dim: int, element_bytes: int, is_decode: bool) -> dict[str, int]:
    group, padded_dim = heads // kv_heads, max(_MIN_DOT, 1 << (dim - 1).bit_length())
    keys = min(_TILE_TOKENS, max(_MIN_DOT, _KEY_BYTES // (padded_dim * element_bytes)))
    band = _MIN_DOT if is_decode else keys
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "PADDED_DIM": padded_dim,
        "BLOCK": BLOCK_TOKENS,
        "BANDS": -(-group * (1 if is_decode else _TILE_TOKENS) // band),
        "BAND": band,
        "KEYS": keys,
    }
