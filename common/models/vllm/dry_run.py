"""Tries vLLM's processor before the weights are fetched.

A sample chat goes through it once whole, and once item by item as in a cluster. A modality is served only if the
tokens, the places of the rows and their positions are the same both ways.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image

from common.config.checkpoint import Checkpoint
from common.errors import UnsupportedModelError
from common.models.dry_run import reason_of, refusing
from common.models.family import Clip, Tower
from common.models.markers import sample_chat
from common.models.placement import mrope_positions, place_pieces
from common.models.vllm.processor import VllmProcessor, as_video, row_runs
from common.wire import Modality

_SIZES = (96, 128), (112, 80)
_FRAMES = 4
_WHO, _ADVICE = "--family vllm", "Without that flag, transformers' processor and towers are used"


def checked(checkpoint: Checkpoint) -> VllmProcessor:
    """Raises StartupError if no modality can be served."""
    with refusing(checkpoint, _WHO, _ADVICE):
        processor, placeholders, faults = VllmProcessor(checkpoint), set(), {}
        if not processor.markers:
            raise UnsupportedModelError("it has no chat template with a place for media")
        for modality in processor.markers:
            try:
                placeholders |= _try(processor, modality)
            except Exception as error:  # the model's code may raise any
                faults[modality] = reason_of(error)
        if not placeholders:
            raise UnsupportedModelError(next(iter(faults.values())))
    processor.placeholders, processor.lacking = sorted(placeholders), faults
    return processor


def check_tower(checkpoint: Checkpoint, tower: Tower) -> None:
    """Raises StartupError unless it gives a sample item the rows that the processor made room for."""
    processor = checked(checkpoint)
    modality = next(each for each in processor.markers if each not in processor.lacking)
    with refusing(checkpoint, _WHO, _ADVICE):
        (piece,) = processor.item(modality, _sample_media(processor, modality)[0]).pieces
        shape, expected = list(tower([piece.features])[0].shape), [piece.rows, checkpoint.embedding_width]
        if shape != expected:
            raise UnsupportedModelError(f"its tower gives rows of shape {shape}, and its config implies {expected}")


def _try(processor: VllmProcessor, modality: Modality) -> set[str]:
    """The tokens with which this modality's pieces begin."""
    tokenizer, media = processor.reference.tokenizer, _sample_media(processor, modality)
    items = [processor.item(modality, each) for each in media]
    pieces = [piece for item in items for piece in item.pieces]
    placeholders = {piece.interleaving.token_ids[0] for piece in pieces if piece.interleaving}
    if not placeholders <= tokenizer.added_tokens_decoder.keys():
        raise UnsupportedModelError("its rows take the place of tokens that a client could type")
    first, *rest = sample_chat(processor.reference, modality, len(media)).split(processor.markers[modality])

    def chat_with(texts: list[str]) -> list[int]:
        chat = first + "".join(text + after for text, after in zip(texts, rest, strict=True))
        return list(tokenizer.encode(chat, add_special_tokens=False))

    markers = [processor.numbered_marker(modality, number + 1) for number in range(len(media))]
    expected, features = processor.call(chat_with(markers), modality, media)
    token_ids, placed = place_pieces(chat_with([item.text for item in items]), placeholders, pieces)
    if token_ids != expected or [piece.ranges(start) for start, piece in placed] != list(map(row_runs, features)):
        raise UnsupportedModelError("its processor writes an item otherwise in a chat than alone")
    ours, theirs = mrope_positions(len(token_ids), placed), processor.positions(expected, features)
    if ours is not None and theirs is not None and not np.array_equal(ours, theirs):
        raise UnsupportedModelError("it gives its media positions in a way of its own")
    return {tokenizer.added_tokens_decoder[token].content for token in placeholders}


def _sample_media(processor: VllmProcessor, modality: Modality) -> list[Any]:
    generator = np.random.default_rng(0)
    if modality is Modality.IMAGE:
        return [Image.fromarray(generator.integers(256, size=(*size, 3), dtype=np.uint8)) for size in _SIZES]
    if modality is Modality.AUDIO:
        return [generator.random(processor.sample_rate, np.float32) - 0.5]
    frames = list(torch.from_numpy(generator.integers(256, size=(_FRAMES, 3, *_SIZES[0]), dtype=np.uint8)))
    return [as_video(Clip(_FRAMES, 2.0, *_SIZES[0], lambda _: iter(frames)), frames, list(range(_FRAMES)))]
