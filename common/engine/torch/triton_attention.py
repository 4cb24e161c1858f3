"""Attention over paged KV with the Triton kernels."""

from typing import Self

import torch

from common.device.copies import upload
from common.engine.torch.span import Span
from common.engine.torch.step_layout import ROW_FIELDS, TILE_TOKENS, StepLayout, pack_layout
from common.scheduling.blocks import BLOCK_TOKENS

_MIN_DOT = 16
_PROGRAMS_PER_MULTIPROCESSOR = 4
_HEADS_IN_A_PROGRAM = 32
_KEY_BYTES = 16 << 10  # of keys in one round of the kernel, which several stages must find room for


class TritonAttention:
    """As `TorchAttention`."""

    def __init__(
        self, kv: torch.Tensor, packed: torch.Tensor, layout: StepLayout, bounds: torch.Tensor | None = None
    ) -> None:
        self._kv, self._layout, self._bounds = kv, layout, bounds
        self._rows = packed[: layout.tasks_at].view(-1, ROW_FIELDS)
        self._tasks, self._tables = packed[layout.tasks_at :], packed[layout.tables_at :]

    @classmethod
    def of(cls, kv: torch.Tensor, spans: list[Span], bounds: torch.Tensor | None = None) -> Self:
        packed, layout = pack_layout(spans, work_shares(kv))
        return cls(kv, upload(torch.from_numpy(packed), kv.device), layout, bounds)

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        blocks, slots = self._rows[:, 0], self._rows[:, 1]
        self._kv[blocks, layer, 0, :, slots] = keys
        self._kv[blocks, layer, 1, :, slots] = values

    def rotate_and_store(
        self,
        layer: int,
        qkv: torch.Tensor,
        rotations: torch.Tensor,
        norms: tuple[torch.Tensor | None, torch.Tensor | None],
        epsilon: float,
    ) -> torch.Tensor:
        """Norm and rotate the queries and keys in contiguous [rows, all heads, head_dim]. Returns the queries."""
        from common.kernels.triton.layer import rotate_and_store

        kv_heads, dim = self._kv.shape[3], qkv.shape[2]
        heads = qkv.shape[1] - 2 * kv_heads
        rotate_and_store[(-(-len(qkv) * qkv.shape[1] // _HEADS_IN_A_PROGRAM),)](
            *(qkv, self._kv[:, layer], self._rows, rotations, *norms, len(qkv), self._kv.stride(0), epsilon),
            *(heads, kv_heads, dim, BLOCK_TOKENS, _HEADS_IN_A_PROGRAM, _power_of_two(dim // 2)),
        )
        return qkv[:, :heads]

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        from common.kernels.triton.attention import attend_paged, merge_splits

        layout, kv_heads, (_, heads, dim) = self._layout, self._kv.shape[3], queries.shape
        queries = queries if queries.stride()[1:] == (dim, 1) else queries.contiguous()
        out = queries.new_empty(queries.shape)
        partials = queries.new_empty(max(1, layout.partials), heads, dim, dtype=torch.float32)
        log_sums = partials.new_empty(partials.shape[:2])
        constants = _kernel_constants(heads, kv_heads, dim, queries.itemsize, layout.is_decode)
        attend_paged[layout.tasks, kv_heads * constants["BANDS"]](
            *(queries, self._kv[:, layer], out, partials, log_sums, self._rows, self._tasks, self._tables),
            *(self._bounds, queries.stride(0), self._kv.stride(0), dim**-0.5),
            **constants,
        )
        if layout.partials:
            merge_splits[layout.rows, heads](out, partials, log_sums, self._rows, heads, dim, constants["PADDED_DIM"])
        return out


def work_shares(kv: torch.Tensor) -> int:
    """How many tasks keep the device busy. Each has a program for each KV head."""
    multiprocessors = torch.cuda.get_device_properties(kv.device).multi_processor_count if kv.is_cuda else 1
    return -(-_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // kv.shape[3])


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _kernel_constants(heads: int, kv_heads: int, dim: int, element_bytes: int, is_decode: bool) -> dict[str, int]:
    group, padded_dim = heads // kv_heads, max(_MIN_DOT, _power_of_two(dim))
    keys = min(TILE_TOKENS, max(_MIN_DOT, _KEY_BYTES // (padded_dim * element_bytes)))
    band = _MIN_DOT if is_decode else keys
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "PADDED_DIM": padded_dim,
        "BLOCK": BLOCK_TOKENS,
        "BANDS": -(-group * (1 if is_decode else TILE_TOKENS) // band),
        "BAND": band,
        "KEYS": keys,
    }
