"""Puts pieces into a prompt: their rows, and each token's place in time, height and width for M-RoPE."""

from collections.abc import Container, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from common.models.family import ProcessedPiece

P = TypeVar("P", bound=ProcessedPiece)


def place_pieces(
    compact: list[int], placeholders: Container[int], pieces: Iterable[P]
) -> tuple[list[int], list[tuple[int, P]]]:
    """`compact` has one placeholder for each piece. Returns the prompt, and where each piece begins in it."""
    token_ids: list[int] = []
    placed: list[tuple[int, P]] = []
    unplaced = iter(pieces)
    for token in compact:
        if token in placeholders:
            piece = next(unplaced)
            placed.append((len(token_ids), piece))
            token_ids += piece.interleaving.token_ids if piece.interleaving else [token] * piece.rows
        else:
            token_ids.append(token)
    return token_ids, placed


def mrope_positions(tokens: int, placed: Sequence[tuple[int, ProcessedPiece]]) -> NDArray[np.int64] | None:
    """[3, tokens], or None when no piece has positions. Text goes on after the largest place before it."""
    stretches = [(start, piece.positions) for start, piece in placed if piece.positions is not None]
    if not stretches:
        return None
    positions = np.empty((3, tokens), np.int64)
    done = origin = following = 0
    for start, own in stretches:
        if start > done:
            positions[:, done:start] = np.arange(following, following + start - done)
            origin = following + start - done
        done = start + own.shape[1]
        positions[:, start:done] = origin + own
        following = origin + int(own.max()) + 1
    positions[:, done:] = np.arange(following, following + tokens - done)
    return positions
