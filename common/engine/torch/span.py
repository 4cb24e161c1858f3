"""One sequence's share of a step."""

from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from common.engine.sampling.sampler import Sampler


class Span(msgspec.Struct, frozen=True, gc=False):
    tokens: list[int]
    """The whole sequence. Those before `start` have their KV in `blocks` already."""
    start: int
    end: int
    blocks: Sequence[int]
    sampler: Sampler | None
    """Set when the span ends the sequence, so that a token is due."""
    media: Sequence[tuple[int, torch.Tensor]] = ()
    """Embedding rows that replace tokens, each run with its first position. They lie within the span."""
    mrope_positions: NDArray[np.int64] | None = None
    """Time, height and width of each token in the span, [3, tokens]."""
    position_delta: int = 0
    """Without `mrope_positions`, a token's rotary position is its index plus this."""
    state_from: Sequence[int] = ()
    """The blocks with the state of recurrent layers at `start`."""
    state_to: Sequence[Sequence[int]] = ()
    """Each of these is to get the state at `end`."""
