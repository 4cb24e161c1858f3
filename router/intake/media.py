"""Turns the media URLs of a chat into items, and remembers the latest results."""

import asyncio
from collections import OrderedDict
from contextlib import closing
from typing import Any

import msgspec

from common.models.family import Order, Processor, TooManyRowsError
from common.models.identity import ModelId
from common.wire import Modality
from router.decoding.pool import DecoderPool
from router.errors import RequestError, too_long
from router.intake.cutting import Cutter, Item
from router.intake.download import Downloader
from router.intake.files import Allowance, MediaFile, no_room
from router.request import MediaRef
from router.settings import ServingSettings

_PARALLEL_ITEMS = 4  # of one request, which therefore cannot fill the decoders' queue
_VIDEO_SHARE = 0.75  # of the context, for all videos together


class MediaIntake:
    def __init__(self, model: ModelId, processor: Processor, decoders: DecoderPool, settings: ServingSettings) -> None:
        self._options = processor.options
        self._settings = settings
        self._downloader = Downloader(settings.media_timeout_s)
        self._cutter = Cutter(model, processor, decoders, settings)
        self._cache: OrderedDict[bytes, Item] = OrderedDict()  # by content and order, never by URL
        self._cache_bytes = 0

    async def load(self, refs: list[MediaRef], kwargs: dict[str, Any], max_tokens: int) -> list[Item]:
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

        async def load_one(ref: MediaRef) -> Item:
            nonlocal rows
            video_rows = int(_VIDEO_SHARE * max_tokens / videos) if ref.modality is Modality.VIDEO else 0
            async with slots:
                item = await self._load(ref, Order(options, ref.low_detail, max_tokens, video_rows), allowance)
            rows += sum(piece.rows for piece in item.pieces)
            if rows > max_tokens:
                raise too_long(f'the media needs more than the limit of {max_tokens} tokens; try detail "low"')
            return item

        tasks = [asyncio.create_task(load_one(ref)) for ref in refs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _load(self, ref: MediaRef, order: Order, allowance: Allowance) -> Item:
        try:
            with closing(MediaFile(allowance)) as media:
                await self._downloader.get(ref.url, media)
                key = msgspec.msgpack.encode((media.finish(), ref.modality, order))
                item = self._cache.get(key) or await self._cutter.cut(ref.modality, media.file, order)
        except ValueError as error:
            code = "context_length_exceeded" if isinstance(error, TooManyRowsError) else f"invalid_{ref.kind}"
            raise RequestError(f"{ref.where}: {error}", code=code, param=ref.where) from error
        except OSError as error:
            raise no_room(error) from error
        self._remember(key, item)
        return item

    def _remember(self, key: bytes, item: Item) -> None:
        if key in self._cache:
            self._cache.move_to_end(key)
        elif item.size_bytes <= self._settings.media_cache_size:
            self._cache[key] = item
            self._cache_bytes += item.size_bytes
            while self._cache_bytes > self._settings.media_cache_size:
                self._cache_bytes -= self._cache.popitem(last=False)[1].size_bytes
