"""Decode steps as CUDA graphs: one launch in place of several hundred. A batch is padded to the next captured size."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from functools import partial

import torch

from common.device.copies import upload, upload_integers
from common.engine.torch.dense_model import DenseModel
from common.engine.torch.span import Span
from common.engine.torch.step_layout import StepLayout, pack_layout
from common.engine.torch.triton_attention import TritonAttention, work_shares

_Step = Callable[[], None]


def batch_sizes(max_batch: int) -> list[int]:
    sizes = {size * 2**power for size in (4, 6) for power in range(max_batch.bit_length())}
    return sorted(size for size in {1, 2, *sizes, max_batch} if size <= max_batch)


class DecodeGraphs:
    """Padding rows write to the pool's last block, which no request may have."""

    def __init__(self, model: DenseModel, kv: torch.Tensor, max_batch: int, max_blocks: int, vocabulary: int) -> None:
        self._model, self._kv, self._shares = model, kv, work_shares(kv)
        self._filler = Span([0], 0, 1, [len(kv) - 1], None)
        self._sizes = batch_sizes(max_batch)
        self._layouts = {size: StepLayout.for_graph(size, self._shares) for size in self._sizes}
        self._packed = kv.new_zeros(self._layouts[max_batch].tables_at + max_batch * max_blocks, dtype=torch.int32)
        self._tokens = kv.new_zeros(2 * max_batch, dtype=torch.long)  # and then their positions
        self._logits = kv.new_empty(max_batch, vocabulary, dtype=torch.float32)
        memory = torch.cuda.graph_pool_handle() if kv.is_cuda else None
        self.is_captured = kv.is_cuda
        self._steps: dict[int, _Step] = {}
        for size in reversed(self._sizes):  # the smaller graphs reuse the memory of the largest
            self._fill([], size)
            step = partial(self._forward, size)
            self._steps[size] = _captured(step, memory) if memory else step

    def takes(self, spans: Collection[Span]) -> bool:
        others = [s for s in spans if not s.sampler or s.end - s.start > 1 or s.media or s.mrope_positions is not None]
        return not others and len(spans) <= self._sizes[-1]

    def __call__(self, spans: list[Span]) -> torch.Tensor:
        """The logits are overwritten by the next call."""
        size = self._sizes[bisect_left(self._sizes, len(spans))]
        self._fill(spans, size)
        self._steps[size]()
        return self._logits[: len(spans)]

    def _fill(self, spans: list[Span], size: int) -> None:
        spans = spans + [self._filler] * (size - len(spans))
        tokens = [span.tokens[span.start] for span in spans] + [span.start + span.position_delta for span in spans]
        packed, _ = pack_layout(spans, self._shares, self._layouts[size])
        self._tokens[: 2 * size] = upload_integers(tokens, self._kv.device)
        self._packed[: len(packed)] = upload(torch.from_numpy(packed), self._kv.device)

    def _forward(self, size: int) -> None:
        attention = TritonAttention(self._kv, self._packed, self._layouts[size])
        self._logits[:size] = self._model.decode(self._tokens[:size], self._tokens[size : 2 * size], attention)


def _captured(step: _Step, memory: "torch.cuda._POOL_HANDLE") -> _Step:
    step()  # compiles the kernel and sets up cuBLAS, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
        step()
    return graph.replay
