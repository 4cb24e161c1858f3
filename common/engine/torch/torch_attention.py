"""Attention over paged KV in plain torch, for any device. It is the twin of `NativeAttention`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch.nn import functional as F

from common.engine.torch.span import Span
from common.scheduling.blocks import BLOCK_TOKENS, blocks_for

# These bound the memory of one call, which no rehearsal of a step could: history tokens, and queries times those.
_MAX_GATHERED, _MAX_SCORES = 1 << 14, 1 << 21


class _Part(NamedTuple):
    """Some queries of one span."""

    blocks: Sequence[int]
    rows: range
    history: range
    """The tokens that any of them sees."""


class _Group:
    """Parts of one length, which attend in one call."""

    def __init__(self, parts: list[_Part], bounds: torch.Tensor) -> None:
        device, width = bounds.device, blocks_for(max(part.history.stop for part in parts))
        table = torch.tensor([[*part.blocks, *[0] * width][:width] for part in parts], device=device)
        edges = torch.tensor(
            [(part.rows.start, part.history.start, part.history.stop) for part in parts], device=device
        )
        first_rows, starts, stops = edges.split(1, dim=1)
        history = starts + torch.arange(max(len(part.history) for part in parts), device=device)
        self.rows = first_rows + torch.arange(len(parts[0].rows), device=device)
        low, high = bounds[self.rows].split(1, dim=2)
        self.mask = ((low <= history[:, None]) & (history[:, None] < high))[:, None]
        # Padding repeats a part's own last token: another request's NaN would get through the mask.
        read = torch.minimum(history, stops - 1)
        self.blocks, self.slots = table.gather(1, read // BLOCK_TOKENS), read % BLOCK_TOKENS


class TorchAttention:
    """For the spans of one step. Tensors are [rows, heads, head_dim], with one row for each token of each span."""

    def __init__(self, kv: torch.Tensor, spans: list[Span], bounds: torch.Tensor | None = None) -> None:
        self._kv, self._spans, self._bounds = kv, spans, bounds

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        blocks, slots = self._places
        self._kv[blocks, layer, 0, :, slots] = keys
        self._kv[blocks, layer, 1, :, slots] = values

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            keys, values = self._history(layer, group)
            attended[group.rows] = F.scaled_dot_product_attention(
                queries[group.rows].transpose(1, 2), keys, values, group.mask, enable_gqa=True
            ).transpose(1, 2)
        return attended

    def attend_with_terms(
        self, layer: int, queries: torch.Tensor, softcap: float | None, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        """Scores level off at `softcap`. A head's sink is the score of one more token, whose value is zero."""
        attended = queries.new_empty(queries.shape)
        for group in self._groups:
            keys, values = self._history(layer, group).float()
            grouped = queries[group.rows].float().unflatten(2, (keys.shape[1], -1))
            scores = torch.einsum("sqhgd,shkd->shgqk", grouped, keys).flatten(1, 2) * keys.shape[3] ** -0.5
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = scores.masked_fill(~group.mask, -torch.inf)
            total = scores.logsumexp(3, keepdim=True)
            if sinks is not None:
                total = torch.logaddexp(total, sinks.float()[:, None, None])
            weights = (scores - total).exp().unflatten(1, (keys.shape[1], -1))
            attended[group.rows] = torch.einsum("shgqk,shkd->sqhgd", weights, values).flatten(2, 3).to(queries.dtype)
        return attended

    def _history(self, layer: int, group: _Group) -> torch.Tensor:
        """[keys and values, parts, kv heads, tokens, head_dim]"""
        return self._kv[:, layer][group.blocks, :, :, group.slots].permute(2, 0, 3, 1, 4)

    @cached_property
    def _places(self) -> tuple[torch.Tensor, ...]:
        places = [(s.blocks[p // BLOCK_TOKENS], p % BLOCK_TOKENS) for s in self._spans for p in range(s.start, s.end)]
        return torch.tensor(places, device=self._kv.device).unbind(1)

    @cached_property
    def _groups(self) -> list[_Group]:
        """Histories in a group are within a factor of two, which bounds the padding."""
        if self._bounds is None:
            seen = [[0, position + 1] for span in self._spans for position in range(span.start, span.end)]
        else:
            seen = self._bounds.tolist()
        alike: dict[tuple[int, int], list[_Part]] = {}
        edges = accumulate((span.end - span.start for span in self._spans), initial=0)
        for span, (first, end) in zip(self._spans, pairwise(edges), strict=True):
            most = max(1, _MAX_SCORES // (seen[end - 1][1] - seen[first][0]))
            for row in range(first, end, most):
                rows = range(row, min(end, row + most))
                part = _Part(span.blocks, rows, range(seen[row][0], seen[rows[-1]][1]))
                alike.setdefault((len(rows), 1 << len(part.history).bit_length()), []).append(part)
        groups, bounds = [], torch.tensor(seen, device=self._kv.device)
        for (queries, history), parts in alike.items():
            most = max(1, min(_MAX_GATHERED, _MAX_SCORES // queries) // history)
            groups += [_Group(parts[at : at + most], bounds) for at in range(0, len(parts), most)]
        return groups
