"""Tries a model's media before its weights are fetched.

A sample chat goes through the model's own processor and a hollow copy of the model, once whole and once piece by piece
as in a cluster. A modality is served only if the language model gets the same tokens, rows and positions both ways.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import GenerationMixin

from common.config.checkpoint import Checkpoint
from common.device.compute import Compute
from common.errors import StartupError, UnsupportedModelError, summary
from common.models.family import Clip, ProcessedItem, ProcessingSpec
from common.models.general_processor import GeneralProcessor, video_arguments
from common.models.general_tower import GeneralTower, language_inputs
from common.models.hollow import hollow_model
from common.models.markers import begins_with_bos, sample_chat
from common.models.placement import mrope_positions, place_pieces
from common.models.pretrained import Half, keep_half, model_class, quietly
from common.models.verdicts import Faults, remembered
from common.wire import Modality

MEDIA = "media"
"""The subject under which this dry run is remembered."""
PLAIN_CPU = Compute(torch.device("cpu"), torch.float32, None, [])
_TOLERANCE = 1e-2  # of the largest value. Rounding stays far below it, and a missed trait far above.
_SAMPLE_SIZES = (96, 128), (112, 80)
_SAMPLE_FRAMES = 4
_CARRIED = {"inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"}
_ADVICE = "docs/use/models.md lists the architectures that work, and --engine vllm --family vllm may run others"


@dataclass(frozen=True)
class Sample:
    inputs: dict[str, Any]
    """What the model's processor makes of the chat."""
    token_ids: list[int]
    media: list[tuple[int, torch.Tensor]]
    """From here on, what a cluster makes of it. Each run of rows, with the position of its first."""
    positions: NDArray[np.int64] | None


class DryRun:
    def __init__(self, checkpoint: Checkpoint, processor_class: type[GeneralProcessor]) -> None:
        self._checkpoint, self._processor_class = checkpoint, processor_class

    @cached_property
    def model(self) -> Any:
        if self._checkpoint.config.is_encoder_decoder:
            raise UnsupportedModelError("it is an encoder-decoder model")
        if not issubclass(model_class(self._checkpoint), GenerationMixin):
            raise UnsupportedModelError("it does not generate one token after another")
        return hollow_model(self._checkpoint)

    def half(self, half: Half) -> Any:
        model = copy.deepcopy(self.model)
        keep_half(model, half, PLAIN_CPU.device)
        return model

    def samples(self) -> tuple[list[Sample], Faults]:
        """One for each modality that works. Raises StartupError if none does."""
        samples, faults = [], {}
        with refusing(self._checkpoint):
            tower = GeneralTower(self.half(Half.TOWERS), self._checkpoint.embedding_width, PLAIN_CPU)
            processor = self._processor_class(self._checkpoint)
            if not processor.markers:
                raise UnsupportedModelError("it has no chat template with a place for media")
            for modality in processor.markers:
                try:
                    samples.append(self._sample(processor, tower, modality))
                except Exception as error:  # the model's code may raise any
                    faults[modality.name] = reason_of(error)
            if not samples:
                raise UnsupportedModelError(next(iter(faults.values())))
        return samples, faults

    def _sample(self, processor: GeneralProcessor, tower: GeneralTower, modality: Modality, count: int = 2) -> Sample:
        items, arguments = _sample_items(processor, modality, count)
        chat, tokenizer = sample_chat(processor.reference, modality, count), processor.reference.tokenizer
        adds_tokens = not begins_with_bos(tokenizer, chat)
        try:
            inputs = processor.call(chat, add_special_tokens=adds_tokens, **arguments)[1]
        except ValueError:
            if count == 1:
                raise
            return self._sample(processor, tower, modality, count=1)  # some processors take only one
        first, *rest = chat.split(processor.markers[modality])
        text = first + "".join(processor.numbered(item.text, index) + rest[index] for index, item in enumerate(items))
        placeholders = tokenizer.convert_tokens_to_ids(list(processor.placeholders))
        pieces = (piece for item in items for piece in item.pieces)
        token_ids, placed = place_pieces(tokenizer.encode(text, add_special_tokens=adds_tokens), placeholders, pieces)
        if token_ids != inputs["input_ids"][0].tolist():
            raise UnsupportedModelError("its processor writes an item otherwise in a chat than alone")
        media: list[tuple[int, torch.Tensor]] = []
        for (start, piece), rows in zip(placed, tower([piece.features for _, piece in placed]), strict=True):
            if rows.shape[1] != self._checkpoint.embedding_width:
                raise UnsupportedModelError("its rows are not as wide as its config says")
            runs = piece.ranges(start)
            media += zip((run.start for run in runs), rows.split(list(map(len, runs))), strict=True)
        sample = Sample(inputs, token_ids, media, mrope_positions(len(token_ids), placed))
        self._compare(sample)
        return sample

    def _compare(self, sample: Sample) -> None:
        theirs = language_inputs(self.model, sample.inputs)
        ours = language_inputs(self.model, {"input_ids": sample.inputs["input_ids"]})
        if unknown := {name for name in theirs if theirs[name] is not None and ours.get(name) is None} - _CARRIED:
            raise UnsupportedModelError(f"its media reach its language model through {min(unknown)}")
        x = ours.get("inputs_embeds")
        x = self.model.get_input_embeddings()(sample.inputs["input_ids"]) if x is None else x
        for position, rows in sample.media:
            x[0, position : position + len(rows)] = rows[:, : x.shape[2]]
        if not are_close(x, theirs["inputs_embeds"]):
            raise UnsupportedModelError("its media change more of a prompt than their own rows")
        if sample.positions is not None and theirs["position_ids"][-3:, 0].tolist() != sample.positions.tolist():
            raise UnsupportedModelError("it gives its media positions in a way of its own")


def media_faults(checkpoint: Checkpoint, processor_class: type[GeneralProcessor]) -> dict[Modality, str]:
    """Why each modality that the model has cannot be served. Raises StartupError if none can."""
    faults = remembered(MEDIA, checkpoint, lambda: DryRun(checkpoint, processor_class).samples()[1])
    return {Modality[name]: reason for name, reason in faults.items()}


def are_close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())


@contextmanager
def refusing(checkpoint: Checkpoint, who: str = "Triptych", advice: str = _ADVICE) -> Iterator[None]:
    try:
        with torch.no_grad(), quietly():
            yield
    except StartupError:
        raise
    except Exception as error:
        model = f"{checkpoint.id.name}, whose architecture is {checkpoint.architecture.name}"
        raise StartupError(f"{who} cannot serve {model}: {reason_of(error).rstrip('.')}. {advice}") from error


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, UnsupportedModelError) else f"a dry run of it failed with {summary(error)}"


def _sample_items(
    processor: GeneralProcessor, modality: Modality, count: int
) -> tuple[list[ProcessedItem], dict[str, Any]]:
    """One or two items, and the same as arguments of the model's processor."""
    generator = torch.Generator().manual_seed(0)
    spec = ProcessingSpec(processor.options(), False, 2**31, 2**31, processor.minds_company)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8)

    if modality is Modality.IMAGE:
        pictures = [noise(3, *size) for size in _SAMPLE_SIZES[:count]]
        images = [[processor.as_image(picture, spec) for picture in pictures]]
        return [processor.process_image(picture, spec) for picture in pictures], {"images": images}
    if modality is Modality.AUDIO:
        sounds = noise(count, processor.sample_rate) / 256 - 0.5
        arguments = {"audio": list(sounds.numpy()), "sampling_rate": processor.sample_rate}
        return [processor.process_audio(iter([sound]), spec) for sound in sounds], arguments
    clip, indices = Clip(_SAMPLE_FRAMES, 2.0, *_SAMPLE_SIZES[0], lambda _: iter(())), list(range(_SAMPLE_FRAMES))
    videos = [video_arguments(clip, list(each), indices) for each in noise(count, len(indices), 3, *_SAMPLE_SIZES[0])]
    together = {
        "videos": [[each["videos"][0][0] for each in videos]],
        "video_metadata": [clip.metadata(indices) for _ in videos],
    }
    return [processor.item(modality, spec, **each) for each in videos], videos[0] | together
