"""Reads a `transformers` mask as bounds: for each query, the first token that it sees and the one after the last.

That covers causal, sliding and chunked attention, and attention both ways inside an image.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function

from common.errors import UnsupportedModelError

_MOST_CELLS = 1 << 24

MaskFunction = Callable[..., Any]


def bounds_of(mask_function: MaskFunction, queries: torch.Tensor, end: int, window: int | None) -> torch.Tensor:
    """`queries` are positions, [sequences, tokens], all before `end`. Returns int32 [sequences, 1, tokens, 2].

    That has the rank of a mask, so a model passes it on, and may cut queries out of it.
    """
    if mask_function is causal_mask_function:
        return torch.stack((torch.zeros_like(queries), queries + 1), dim=-1)[:, None].int()
    reach = min(end, window + queries.shape[1]) if window else end
    keys = (queries[:, -1:] + 1 - reach).clamp(min=0) + torch.arange(reach, device=queries.device)
    parts = queries.split(max(1, _MOST_CELLS // keys.numel()), dim=1)
    return torch.cat([_bounds(mask_function, part, keys) for part in parts], dim=1)[:, None].int()


def _bounds(mask_function: MaskFunction, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    sequences = torch.arange(len(queries), device=queries.device)[:, None, None]
    seen = mask_function(sequences, torch.zeros_like(sequences), queries[:, :, None], keys[:, None]).byte()
    first, last = seen.argmax(2), seen.shape[2] - seen.flip(2).argmax(2)
    bounds = torch.stack((first, last), dim=-1)
    if (seen.sum(2) != last - first).any() or (bounds.diff(dim=1) < 0).any():
        raise UnsupportedModelError("its attention mask has gaps")
    return bounds + keys[:, :1, None]
