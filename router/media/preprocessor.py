"""Joins a decoder to a family's processor: a file in, pieces out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

import msgspec
import torch

from common.identity import ModelId, piece_key
from common.models.family import Clip, Cut, Order, Processor
from common.wire import Modality
from router.media.workers.messages import Job, Limits, OpenVideo, ReadAudio, ReadFrames, ReadImage, VideoInfo
from router.media.workers.pool import Decoder, DecoderPool
from router.request import Piece
from router.settings import ServingSettings


@dataclass(frozen=True)
class Item:
    modality: Modality
    text: str
    pieces: list[Piece]

    @property
    def size_bytes(self) -> int:
        return sum(piece.features.data.nbytes for piece in self.pieces)


class Cutter:
    def __init__(self, model: ModelId, processor: Processor, decoders: DecoderPool, settings: ServingSettings) -> None:
        self._model = model
        self._processor = processor
        self._decoders = decoders
        self._settings = settings

    async def cut(self, modality: Modality, file: IO[bytes], order: Order) -> Item:
        """Raises ValueError with the cause."""
        return await self._decoders.run(self._job(modality), file, partial(self._item, modality, order))

    def _job(self, modality: Modality) -> Job:
        limits = Limits(self._settings.max_pixels, self._settings.max_duration_s)
        if modality is Modality.AUDIO:
            return ReadAudio(limits, self._processor.sample_rate, self._processor.window_samples)
        return OpenVideo(limits) if modality is Modality.VIDEO else ReadImage(limits)

    def _item(self, modality: Modality, order: Order, decoder: Decoder) -> Item:
        try:
            cut = self._cut(modality, order, decoder)
        except (RuntimeError, ArithmeticError) as error:
            raise ValueError(f"the model's processor cannot take it: {error}") from error
        key = partial(piece_key, self._model, modality)
        return Item(
            modality, cut.text, [Piece(modality, key(p.features), p.features, p.rows, p.grid) for p in cut.pieces]
        )

    def _cut(self, modality: Modality, order: Order, decoder: Decoder) -> Cut:
        if modality is Modality.IMAGE:
            (picture,) = _pictures(decoder)
            return self._processor.cut_image(picture, order)
        if modality is Modality.AUDIO:
            return self._processor.cut_audio(map(torch.from_numpy, decoder.arrays()), order)
        info = decoder.receive()
        assert isinstance(info, VideoInfo)
        clip = Clip(**msgspec.structs.asdict(info), frames=partial(self._frames, decoder))
        return self._processor.cut_video(clip, order)

    def _frames(self, decoder: Decoder, indices: Sequence[int]) -> Iterator[torch.Tensor]:
        if len(indices) > (limit := self._settings.max_video_frames):
            raise ValueError(f"{len(indices)} sampled frames exceed the server's --max-video-frames of {limit}")
        decoder.send(ReadFrames(list(indices)))
        return _pictures(decoder)


def _pictures(decoder: Decoder) -> Iterator[torch.Tensor]:
    return (torch.from_numpy(pixels).permute(2, 0, 1) for pixels in decoder.arrays())
