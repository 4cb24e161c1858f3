"""Turns the media URLs of a chat into items."""

import asyncio
from contextlib import closing
from typing import Any

import msgspec

from common.identity import ModelId
from common.models.family import ProcessingSpec, Processor, TooManyRowsError
from common.wire import Modality
from router.errors import RequestError, cannot_store, too_long
from router.media.files import Allowance, MediaFile
from router.media.preprocessor import Item, Preprocessor
from router.request import MediaRef, Qos
from router.resources import SharedResources
from router.settings import ServingSettings
from router.telemetry import metrics

_PARALLEL_ITEMS = 4  # of one request, which therefore cannot fill the media workers' queue
_VIDEO_SHARE = 0.75  # of the context, for all videos together


class MediaIntake:
    def __init__(
        self, model: ModelId, processor: Processor, resources: SharedResources, settings: ServingSettings
    ) -> None:
        self._options = processor.options
        self._settings = settings
        self._model = model
        self._downloader = resources.downloader
        self._preprocessor = Preprocessor(model, processor, resources.workers, settings)
        self._store = resources.store
        self._disk = resources.disk

    async def load(self, refs: list[MediaRef], kwargs: dict[str, Any], max_tokens: int, qos: Qos) -> list[Item]:
        """Stops at the first bad item, or as soon as the media alone exceeds `max_tokens`."""
        if len(refs) > (limit := self._settings.max_items):
            raise RequestError(f"{len(refs)} media items exceed the server's --max-items of {limit}", param="messages")
        try:
            options = msgspec.convert(kwargs, self._options)
        except msgspec.ValidationError as error:
            raise RequestError(f"mm_processor_kwargs: {str(error)[:400]}", param="mm_processor_kwargs") from error
        videos = sum(ref.modality is Modality.VIDEO for ref in refs)
        allowance = Allowance(self._settings.max_media_size)
        slots = asyncio.Semaphore(_PARALLEL_ITEMS)
        rows = 0
        sizes: dict[bytes, int] = {}

        async def load_one(ref: MediaRef) -> Item:
            nonlocal rows
            video_rows = int(_VIDEO_SHARE * max_tokens / videos) if ref.modality is Modality.VIDEO else 0
            async with slots:
                key, item = await self._load(
                    ref, ProcessingSpec(options, ref.low_detail, max_tokens, video_rows), allowance, qos
                )
            rows += sum(piece.rows for piece in item.pieces)
            if rows > max_tokens:
                raise too_long(max_tokens, 'the media needs more than that; try detail "low"')
            sizes[key] = item.size_bytes
            return self._store.use(qos.claim, key, item, sum(sizes.values()))

        tasks = [asyncio.create_task(load_one(ref)) for ref in refs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _load(self, ref: MediaRef, spec: ProcessingSpec, allowance: Allowance, qos: Qos) -> tuple[bytes, Item]:
        try:
            with closing(MediaFile(allowance, self._disk, qos.claim)) as media:
                await self._downloader.get(ref.url, media)
                key = msgspec.msgpack.encode((self._model, media.finish(), ref.modality, spec, qos.salt))
                known = self._store.get(key)
                metrics.media_items.labels("hit" if known else "miss").inc()
                if known:
                    return key, known
                self._store.buffer.check(qos.claim)
                return key, await self._preprocessor.process(ref.modality, media.file, spec, qos)
        except ValueError as error:
            code = "context_length_exceeded" if isinstance(error, TooManyRowsError) else f"invalid_{ref.kind}"
            raise RequestError(f"{ref.where}: {error}", code=code, param=ref.where) from error
        except OSError as error:
            raise cannot_store(error) from error
