"""Tells the Triton kernels where a step's rows lie in the KV pool, and how to share out their attention.

It is one array, so that it takes one copy, and a CUDA graph can reuse it.
"""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from common.engine.torch.span import Span
from common.scheduling.blocks import BLOCK_TOKENS

TILE_TOKENS = 64
ROW_FIELDS, TASK_FIELDS = 4, 6
_TOKENS_AT_ONE_COST = 16  # so many queries read their history as quickly as one
_SHORTEST_SPLIT = 256


@dataclass(frozen=True)
class StepLayout:
    """The sizes of the array's parts, which are in this order.

    - For each row: its block, its slot there, the first of its partial results, and the splits of its history.
    - For each task, which is a tile of one span's rows against one split of their history: the first row, the number
      of rows, the first one's position, where the span's block table begins, the split, and the number of splits.
    - The block tables.
    """

    rows: int
    tasks: int
    partials: int
    is_decode: bool

    @classmethod
    def for_graph(cls, rows: int, shares: int) -> "StepLayout":
        """Has room for the tasks of any decode step with so many rows."""
        tasks = _aligned(rows + shares)
        return cls(rows, tasks, tasks, is_decode=True)

    @property
    def tasks_at(self) -> int:
        return ROW_FIELDS * self.rows

    @property
    def tables_at(self) -> int:
        return self.tasks_at + TASK_FIELDS * self.tasks


def pack_layout(
    spans: list[Span], shares: int, fixed: StepLayout | None = None
) -> tuple[NDArray[np.int32], StepLayout]:
    """Histories are split until no task has more than one of so many shares of the work, and holds up the rest."""
    as_arrays = [span.blocks if isinstance(span.blocks, array) else array("i", span.blocks) for span in spans]
    tables = np.frombuffer(b"".join(as_arrays), np.int32)
    numbers = [span.start for span in spans] + [span.end for span in spans] + [len(span.blocks) for span in spans]
    starts, ends, table_lengths = np.frombuffer(array("q", numbers), np.int64).reshape(3, -1)
    lengths, table_starts = ends - starts, _offsets(table_lengths)

    of_span, number = _expand(-(-lengths // TILE_TOKENS))
    positions, tile_tables = starts[of_span] + number * TILE_TOKENS, table_starts[of_span]
    counts = np.minimum(TILE_TOKENS, ends[of_span] - positions)
    histories = positions + counts
    work = int(histories @ -(-counts // _TOKENS_AT_ONE_COST))
    splits = -(-histories // max(_SHORTEST_SPLIT, -(-work // shares)))

    of_tile, token = _expand(counts)
    row_positions, row_splits = positions[of_tile] + token, splits[of_tile]
    row_blocks, row_partials = (
        tables[tile_tables[of_tile] + row_positions // BLOCK_TOKENS],
        row_splits * (row_splits > 1),
    )
    rows = np.array([row_blocks, row_positions % BLOCK_TOKENS, _offsets(row_partials), row_splits])

    of_tile, split = _expand(splits)
    tasks = np.array([_offsets(counts), counts, positions, tile_tables, splits, splits])[:, of_tile]
    tasks[4] = split

    layout = fixed or StepLayout(len(token), _aligned(len(split)), int(row_partials.sum()), len(token) == len(counts))
    idle = np.zeros(TASK_FIELDS * (layout.tasks - len(split)), np.int32)
    return np.concatenate([rows.T, tasks.T, idle, tables], axis=None, dtype=np.int32), layout


def _aligned(tasks: int) -> int:
    """Triton compiles a kernel again for pointers that are not aligned to 16 bytes."""
    return tasks + tasks % 2


def _offsets(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    offsets: NDArray[np.int64] = counts.cumsum() - counts
    return offsets


def _expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64] | slice, NDArray[np.int64]]:
    """For groups of these sizes: an index that gives each member's group, and its place there."""
    if counts.max() == 1:
        return slice(None), counts - 1
    groups = np.arange(len(counts)).repeat(counts)
    return groups, np.arange(len(groups)) - _offsets(counts)[groups]
