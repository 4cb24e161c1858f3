"""Attention over paged KV in plain torch, for any device. It is the twin of `NativeAttention`."""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import torch
from torch.nn import functional as F

from common.engine.torch.span import Span
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for

# These bound the memory of one call, which no rehearsal of a step could: history tokens, and queries times those.
_MAX_GATHERED, _MAX_SCORES = 1 << 14, 1 << 21


class _Group:
    """Spans of one length, which attend in one call."""

    def __init__(self, spans: list[Span], first_rows: list[int], visible: int, device: torch.device) -> None:
        steps = torch.arange(spans[0].end - spans[0].start, device=device)
        history = torch.arange(visible or max(span.end for span in spans), device=device)
        width = blocks_for(len(history))
        table = torch.tensor([(span.blocks + [0] * width)[:width] for span in spans], device=device)
        if visible:
            read, self.mask = history.expand(len(spans), -1), None
        else:
            positions = torch.tensor([span.start for span in spans], device=device)[:, None] + steps
            # Padding repeats a span's own last token: another request's NaN would get through the mask.
            read, self.mask = torch.minimum(history, positions[:, -1:]), (history <= positions[:, :, None])[:, None]
        self.rows = torch.tensor(first_rows, device=device)[:, None] + steps
        self.blocks, self.slots = table.gather(1, read // BLOCK_TOKENS), read % BLOCK_TOKENS


class TorchAttention:
    """For the spans of one step. Tensors are [rows, heads, head_dim], with one row for each token of each span.

    A query sees the first `visible` tokens of its blocks or, without that, those up to its own.
    """

    def __init__(self, kv: torch.Tensor, spans: list[Span], visible: int = 0) -> None:
        self._kv, self._spans, self._visible = kv, spans, visible

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        blocks, slots = self._places
        self._kv[blocks, layer, 0, :, slots] = keys
        self._kv[blocks, layer, 1, :, slots] = values

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            keys, values = self._kv[:, layer][group.blocks, :, :, group.slots].permute(2, 0, 3, 1, 4)
            attended[group.rows] = F.scaled_dot_product_attention(
                queries[group.rows].transpose(1, 2), keys, values, group.mask, enable_gqa=True
            ).transpose(1, 2)
        return attended

    @cached_property
    def _places(self) -> tuple[torch.Tensor, ...]:
        places = [(s.blocks[p // BLOCK_TOKENS], p % BLOCK_TOKENS) for s in self._spans for p in range(s.start, s.end)]
        return torch.tensor(places, device=self._kv.device).unbind(1)

    @cached_property
    def _groups(self) -> list[_Group]:
        """Histories in a group are within a factor of two, which bounds the padding."""
        alike: dict[tuple[int, int], tuple[list[Span], list[int]]] = {}
        first_rows = accumulate((span.end - span.start for span in self._spans), initial=0)
        for span, row in zip(self._spans, first_rows, strict=False):
            most = max(1, _MAX_SCORES // (self._visible or span.end))
            for start in range(span.start, span.end, most):
                part = replace(span, start=start, end=min(span.end, start + most))
                members, rows = alike.setdefault(
                    (part.end - start, self._visible or 1 << part.end.bit_length()), ([], [])
                )
                members.append(part)
                rows.append(row + start - span.start)
        groups = []
        for (queries, history), (members, rows) in alike.items():
            most = max(1, min(_MAX_GATHERED, _MAX_SCORES // queries) // history)
            for at in range(0, len(members), most):
                groups.append(_Group(members[at : at + most], rows[at : at + most], self._visible, self._kv.device))
        return groups
