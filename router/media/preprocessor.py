"""Joins a media worker to a family's processor: a file in, pieces out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from common.identity import ModelId, piece_key
from common.models.family import Clip, ProcessedItem, ProcessingSpec, Processor
from common.wire import Modality
from router.media.workers.messages import (
    Job,
    MediaLimits,
    OpenVideo,
    Page,
    Pages,
    ReadAudio,
    ReadFrames,
    ReadImage,
    ReadPage,
    VideoInfo,
    check_pixels,
)
from router.media.workers.pool import MediaWorker, MediaWorkerPool
from router.request import Piece, Qos
from router.settings import ServingSettings


@dataclass(frozen=True, eq=False)
class Item:
    modality: Modality
    text: str
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def size_bytes(self) -> int:
        return sum(piece.features.size_bytes for piece in self.pieces)


@dataclass(frozen=True)
class Document:
    """A file with pages, of which none has been read yet."""

    pages: list[Page]
    rows: int


class Preprocessor:
    def __init__(
        self, model: ModelId, processor: Processor, workers: MediaWorkerPool, settings: ServingSettings
    ) -> None:
        self._model = model
        self._processor = processor
        self._workers = workers
        self._settings = settings
        self._limits = MediaLimits(settings.max_pixels, settings.max_duration_s)

    async def process(self, modality: Modality, file: IO[bytes], spec: ProcessingSpec, qos: Qos) -> Item | Document:
        """Raises ValueError with the cause."""
        if modality is Modality.IMAGE:
            job = ReadImage(self._limits, self._settings.max_items)
            return await self._workers.run(qos.tenant, job, file, partial(self._image_or_document, spec, qos.salt))
        return await self._run(self._clip_job(modality), modality, file, spec, qos)

    async def process_page(self, page: Page, file: IO[bytes], spec: ProcessingSpec, qos: Qos) -> Item:
        """One page of a file at a time: media workers share its position."""
        return await self._run(ReadPage(self._limits, page), Modality.IMAGE, file, spec, qos)

    async def _run(self, job: Job, modality: Modality, file: IO[bytes], spec: ProcessingSpec, qos: Qos) -> Item:
        def read(worker: MediaWorker) -> Item:
            return self._item(modality, qos.salt, partial(self._process, modality, spec, worker))

        return await self._workers.run(qos.tenant, job, file, read)

    def _clip_job(self, modality: Modality) -> Job:
        if modality is Modality.AUDIO:
            return ReadAudio(self._limits, self._processor.sample_rate, self._processor.window_samples)
        return OpenVideo(self._limits)

    def _image_or_document(self, spec: ProcessingSpec, salt: bytes, worker: MediaWorker) -> Item | Document:
        result = worker.receive()
        worker.receive()  # the job's end
        if isinstance(result, Pages):
            return self._document(result.pages, spec)
        assert isinstance(result, np.ndarray)
        return self._item(Modality.IMAGE, salt, partial(self._processor.process_image, _picture(result), spec))

    def _document(self, pages: list[Page], spec: ProcessingSpec) -> Document:
        sized, rows = [], 0
        for number, page in enumerate(pages, start=1):
            with naming_page(number):
                if page.is_pdf:
                    plan = self._processor.plan_image(page.height, page.width, spec)
                    page = msgspec.structs.replace(page, height=plan.height, width=plan.width)
                check_pixels(page.width, page.height, self._limits.pixels)
                rows += self._processor.plan_image(page.height, page.width, spec).rows
            sized.append(page)
        return Document(sized, rows)

    def _item(self, modality: Modality, salt: bytes, process: Callable[[], ProcessedItem]) -> Item:
        try:
            processed = process()
        except (RuntimeError, ArithmeticError) as error:
            raise ValueError(f"the model's processor cannot take it: {error}") from error
        key = partial(piece_key, self._model, modality, salt=salt)
        return Item(
            modality,
            processed.text,
            [Piece(**vars(each), modality=modality, key=key(each.features)) for each in processed.pieces],
        )

    def _process(self, modality: Modality, spec: ProcessingSpec, worker: MediaWorker) -> ProcessedItem:
        if modality is Modality.IMAGE:
            (picture,) = map(_picture, worker.arrays())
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
        return map(_picture, worker.arrays())


@contextmanager
def naming_page(number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"page {number}: {error}") from error


def _picture(pixels: NDArray[np.uint8]) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)
