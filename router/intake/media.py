"""Turns image URLs into pieces, in a bounded pool of workers, and remembers the latest results."""

import asyncio
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec
from blake3 import blake3

from common.models.family import Processor
from common.models.identity import ModelId, piece_key
from common.node.resources import usable_cores
from common.wire import Modality
from router.errors import RequestError, too_long
from router.intake.download import Allowance, Downloader
from router.intake.images import decode_image
from router.request import ImageRef, Piece
from router.settings import ServingSettings

_MAX_WORKERS = 8
_PARALLEL_ITEMS = 4  # of one request, which therefore cannot fill the workers' queue


@dataclass(frozen=True)
class Item:
    text: str
    pieces: list[Piece]

    @property
    def size_bytes(self) -> int:
        return sum(piece.features.data.nbytes for piece in self.pieces)


class MediaIntake:
    def __init__(self, model: ModelId, processor: Processor, settings: ServingSettings) -> None:
        self._model = model
        self._processor = processor
        self._settings = settings
        self._downloader = Downloader(settings.media_timeout_s)
        self._workers = ThreadPoolExecutor(min(_MAX_WORKERS, usable_cores()), "media")
        self._cache: OrderedDict[bytes, Item] = OrderedDict()  # by content and options, never by URL
        self._cache_bytes = 0

    async def load(self, images: list[ImageRef], kwargs: dict[str, Any], max_tokens: int) -> list[Item]:
        """Stops at the first bad image, or as soon as the images alone exceed `max_tokens`."""
        if len(images) > self._settings.max_images:
            raise RequestError(f"{len(images)} images exceed the limit of {self._settings.max_images}")
        try:
            options = {low: self._processor.options(kwargs, low) for low in (False, True)}
        except ValueError as error:
            raise RequestError(f"mm_processor_kwargs: {error}", param="mm_processor_kwargs") from error
        allowance = Allowance(self._settings.max_body_size)
        slots = asyncio.Semaphore(_PARALLEL_ITEMS)
        rows = 0

        async def load_one(image: ImageRef) -> Item:
            nonlocal rows
            try:
                async with slots:
                    data = await self._downloader.get(image.url, allowance)
                    item = await self._item(data, options[image.low_detail])
            except ValueError as error:
                raise RequestError(f"{image.where}: {error}", code="invalid_image", param=image.where) from error
            rows += sum(piece.rows for piece in item.pieces)
            if rows > max_tokens:
                raise too_long(f'the images need more than the limit of {max_tokens} tokens; try detail "low"')
            return item

        tasks = [asyncio.create_task(load_one(image)) for image in images]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _item(self, data: bytes, options: dict[str, Any]) -> Item:
        key = await asyncio.to_thread(lambda: blake3(msgspec.json.encode(options)).update(data).digest())
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        item = await asyncio.get_running_loop().run_in_executor(self._workers, self._cut, data, options)
        if key not in self._cache:
            self._cache[key] = item
            self._cache_bytes += item.size_bytes
        while self._cache_bytes > self._settings.media_cache_size:
            self._cache_bytes -= self._cache.popitem(last=False)[1].size_bytes
        return item

    def _cut(self, data: bytes, options: dict[str, Any]) -> Item:
        image = decode_image(data, self._settings.max_image_pixels)
        try:
            cut = self._processor.cut_image(image, options)
        except (RuntimeError, ArithmeticError) as error:
            raise ValueError(f"the model cannot take a {image.width}x{image.height} image: {error}") from error
        kind = Modality.IMAGE
        return Item(cut.text, [Piece(kind, piece_key(self._model, kind, f), f, rows) for f, rows in cut.pieces])
