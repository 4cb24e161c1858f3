"""M-RoPE: each token's place in time, height and width."""

import numpy as np
from numpy.typing import NDArray

from router.request import Piece


def mrope_positions(tokens: int, pieces: list[tuple[int, Piece]]) -> NDArray[np.int64] | None:
    """[3, tokens], or None when no piece has a grid. Text goes on after the largest place before it."""
    grids = [(start, piece.grid) for start, piece in pieces if piece.grid]
    if not grids:
        return None
    positions = np.empty((3, tokens), np.int64)
    done = origin = following = 0
    for start, grid in grids:
        if start > done:
            positions[:, done:start] = np.arange(following, following + start - done)
            origin = following + start - done
        done = start + grid.height * grid.width
        positions[0, start:done] = origin + grid.time
        positions[1:, start:done] = origin + np.indices((grid.height, grid.width)).reshape(2, -1)
        following = origin + max(grid.time + 1, grid.height, grid.width)
    positions[:, done:] = np.arange(following, following + tokens - done)
    return positions
