"""The keys that KV blocks are cached under. Each covers all tokens, media and positions up to its block's end."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from common.scheduling.blocks import BLOCK_TOKENS


class MediaSpan(msgspec.Struct, frozen=True, array_like=True):
    """Media in a prompt. With bare token ids, a cache would take one image for another."""

    key: Annotated[bytes, msgspec.Meta(max_length=64)]
    start: int
    stop: int


def media_span(piece_key: bytes, start: int, stop: int, mrope_positions: NDArray[np.int64] | None) -> MediaSpan:
    """The same frames at another rate have other positions. Those of text follow from the media before it."""
    positions = b"" if mrope_positions is None else mrope_positions[:, start:stop].tobytes()
    return MediaSpan(blake3(msgspec.msgpack.encode((piece_key, stop - start, positions))).digest(), start, stop)


def check_layout(stretches: Iterable[MediaSpan | range], tokens: int) -> None:
    end = 0
    for stretch in stretches:
        if not end <= stretch.start < stretch.stop <= tokens:
            raise ValueError("item offsets must be in order, apart, not empty, and inside the prompt")
        end = stretch.stop


class BlockKeys:
    """Of one sequence, as far as `extend` has seen it."""

    def __init__(self, salt: bytes = b"", media_spans: Sequence[MediaSpan] = ()) -> None:
        self._salt = salt
        self._keys: list[bytes] = []
        self._media_spans: dict[int, list[MediaSpan]] = {}
        for each in media_spans:
            for index in range(each.start // BLOCK_TOKENS, (each.stop - 1) // BLOCK_TOKENS + 1):
                self._media_spans.setdefault(index, []).append(each)

    def extend(self, tokens: list[int]) -> list[bytes]:
        """A key for each full block."""
        keys = self._keys
        for index in range(len(keys), len(tokens) // BLOCK_TOKENS):
            block, before = tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS], keys[-1] if keys else self._salt
            keys.append(blake3(msgspec.msgpack.encode((before, block, self._media_spans.get(index)))).digest())
        return keys


def reusable_blocks(tokens: int) -> int:
    """The last token is always computed, for its logits."""
    return (tokens - 1) // BLOCK_TOKENS
