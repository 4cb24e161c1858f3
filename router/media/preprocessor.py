"""Joins a media worker to a family's processor: a file in, pieces out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

import msgspec
import torch

from common.identity import ModelId, piece_key
from common.models.family import Clip, ProcessedItem, ProcessingSpec, Processor
from common.wire import Modality
from router.media.workers.messages import Job, MediaLimits, OpenVideo, ReadAudio, ReadFrames, ReadImage, VideoInfo
from router.media.workers.pool import MediaWorker, MediaWorkerPool
from router.request import Piece, Qos
from router.settings import ServingSettings


@dataclass(frozen=True, eq=False)
class Item:
    modality: Modality
    text: str
    pieces: list[Piece]

    @property
    def size_bytes(self) -> int:
        return sum(piece.features.data.nbytes for piece in self.pieces)


class Preprocessor:
    def __init__(
        self, model: ModelId, processor: Processor, workers: MediaWorkerPool, settings: ServingSettings
    ) -> None:
        self._model = model
        self._processor = processor
        self._workers = workers
        self._settings = settings

    async def process(self, modality: Modality, file: IO[bytes], spec: ProcessingSpec, qos: Qos) -> Item:
        """Raises ValueError with the cause."""
        return await self._workers.run(
            qos.tenant, self._job(modality), file, partial(self._item, modality, spec, qos.salt)
        )

    def _job(self, modality: Modality) -> Job:
        limits = MediaLimits(self._settings.max_pixels, self._settings.max_duration_s)
        if modality is Modality.AUDIO:
            return ReadAudio(limits, self._processor.sample_rate, self._processor.window_samples)
        return OpenVideo(limits) if modality is Modality.VIDEO else ReadImage(limits)

    def _item(self, modality: Modality, spec: ProcessingSpec, salt: bytes, worker: MediaWorker) -> Item:
        try:
            processed = self._process(modality, spec, worker)
        except (RuntimeError, ArithmeticError) as error:
            raise ValueError(f"the model's processor cannot take it: {error}") from error
        key = partial(piece_key, self._model, modality, salt=salt)
        return Item(
            modality,
            processed.text,
            [Piece(modality, key(p.features), p.features, p.rows, p.grid) for p in processed.pieces],
        )

    def _process(self, modality: Modality, spec: ProcessingSpec, worker: MediaWorker) -> ProcessedItem:
        if modality is Modality.IMAGE:
            (picture,) = _pictures(worker)
            return self._processor.process_image(picture, spec)
        if modality is Modality.AUDIO:
            return self._processor.process_audio(map(torch.from_numpy, worker.arrays()), spec)
        info = worker.receive()
        assert isinstance(info, VideoInfo)
        clip = Clip(**msgspec.structs.asdict(info), frames=partial(self._frames, worker))
        return self._processor.process_video(clip, spec)

    def _frames(self, worker: MediaWorker, indices: Sequence[int]) -> Iterator[torch.Tensor]:
        if len(indices) > (limit := self._settings.max_video_frames):
            raise ValueError(f"{len(indices)} sampled frames exceed the server's --max-video-frames of {limit}")
        worker.send(ReadFrames(list(indices)))
        return _pictures(worker)


def _pictures(worker: MediaWorker) -> Iterator[torch.Tensor]:
    return (torch.from_numpy(pixels).permute(2, 0, 1) for pixels in worker.arrays())
