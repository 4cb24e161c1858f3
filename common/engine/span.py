"""One sequence's share of a step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from common.engine.sampler import Sampler


@dataclass(frozen=True, slots=True)
class Span:
    tokens: list[int]
    """The whole sequence. Those before `start` have their KV in `blocks` already."""
    start: int
    end: int
    blocks: list[int]
    sampler: Sampler | None
    """Set when the span ends the sequence, so that a token is due."""
    media: Sequence[tuple[int, torch.Tensor]] = ()
    """Embedding rows that replace tokens, each run with its first position. They lie within the span."""
