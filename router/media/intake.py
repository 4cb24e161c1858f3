"""Turns the media URLs of a chat into items."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec

from common.identity import ModelId
from common.models.family import ProcessingSpec, Processor, TooManyRowsError
from common.wire import Modality
from router.errors import RequestError, cannot_store, too_long
from router.media.files import Allowance, MediaFile
from router.media.preprocessor import Document, Item, Preprocessor, naming_page
from router.media.workers.messages import Page
from router.request import MediaRef, Qos
from router.resources import SharedResources
from router.settings import ServingSettings
from router.telemetry import metrics

_PARALLEL_ITEMS = 4  # of one request, which therefore cannot fill the media workers' queue
_VIDEO_SHARE = 0.75  # of the context, for all videos together


@dataclass
class _Totals:
    """What one request's media has come to so far."""

    allowance: Allowance
    max_items: int
    max_rows: int
    items: int
    rows: int = 0
    sizes_bytes: dict[bytes, int] = field(default_factory=dict)

    def add_rows(self, rows: int, advice: str = 'try detail "low"') -> None:
        self.rows += rows
        if self.rows > self.max_rows:
            raise too_long(self.max_rows, f"the media needs more than that; {advice}")

    def add_document(self, document: Document) -> None:
        pages = len(document.pages)
        self.items += pages - 1
        if self.items > self.max_items:
            raise ValueError(f"with its pages, the request exceeds the server's --max-items of {self.max_items}")
        advice = f'a document takes {document.rows} in {pages} page(s). Send fewer, or try detail "low"'
        self.add_rows(document.rows, advice)


class MediaIntake:
    def __init__(
        self, model: ModelId, processor: Processor, resources: SharedResources, settings: ServingSettings
    ) -> None:
        self._options, self._minds_company = processor.options, processor.minds_company
        self._settings = settings
        self._model = model
        self._downloader = resources.downloader
        self._preprocessor = Preprocessor(model, processor, resources.workers, settings)
        self._store = resources.store
        self._disk = resources.disk

    async def load(self, refs: list[MediaRef], kwargs: dict[str, Any], max_tokens: int, qos: Qos) -> list[list[Item]]:
        """For each ref, its item or one for each of its pages.

        Stops at the first bad item, or as soon as the media alone exceeds `max_tokens`.
        """
        if len(refs) > (limit := self._settings.max_items):
            raise RequestError(f"{len(refs)} media items exceed the server's --max-items of {limit}", param="messages")
        try:
            options = msgspec.convert(kwargs, self._options)
        except msgspec.ValidationError as error:
            raise RequestError(f"mm_processor_kwargs: {str(error)[:400]}", param="mm_processor_kwargs") from error
        videos = sum(ref.modality is Modality.VIDEO for ref in refs)
        has_company = self._minds_company and sum(ref.modality is Modality.IMAGE for ref in refs) > 1
        totals = _Totals(Allowance(self._settings.max_media_size), limit, max_tokens, items=len(refs))
        slots = asyncio.Semaphore(_PARALLEL_ITEMS)

        async def load_one(ref: MediaRef) -> list[Item]:
            video_rows = int(_VIDEO_SHARE * max_tokens / videos) if ref.modality is Modality.VIDEO else 0
            async with slots:
                with _blaming(ref, max_tokens):
                    spec = ProcessingSpec(options, ref.low_detail, max_tokens, video_rows, has_company)
                    return await self._load(ref, spec, totals, qos)

        tasks = [asyncio.create_task(load_one(ref)) for ref in refs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _load(self, ref: MediaRef, spec: ProcessingSpec, totals: _Totals, qos: Qos) -> list[Item]:
        with closing(MediaFile(totals.allowance, self._disk, qos.claim)) as media:
            await self._downloader.get(ref.url, media)
            key = msgspec.msgpack.encode((self._model, media.finish(), ref.modality, spec, qos.salt))
            known, kind = self._store.get(key), (ref.modality, ref.low_detail, media.size_bytes.bit_length() // 2)
            if not known:
                self._store.check_room(qos.claim, kind)
            result = known or await self._preprocessor.process(ref.modality, media.file, spec, qos)
            if isinstance(result, Document):
                totals.add_document(result)
                return await self._load_pages(result.pages, key, media.file, spec, totals, qos)
        metrics.media_items.labels("hit" if known else "miss").inc()
        totals.add_rows(result.rows)
        return [self._use(key, kind, result, totals, qos)]

    async def _load_pages(
        self, pages: list[Page], file_key: bytes, file: IO[bytes], spec: ProcessingSpec, totals: _Totals, qos: Qos
    ) -> list[Item]:
        """Each page is a job of its own, so that documents take turns, and one that is too large stops early."""
        keys = [file_key + msgspec.msgpack.encode(page.index) for page in pages]
        kind = Page, spec.low_detail
        # Those in the cache first. In a document that outgrows it, each new page would push out a later one.
        items = {key: self._use(key, kind, item, totals, qos) for key in keys if (item := self._store.get(key))}
        for number, (key, page) in enumerate(zip(keys, pages, strict=True), start=1):
            item = self._store.get(key)
            metrics.media_items.labels("hit" if item else "miss").inc()
            if not item:
                self._store.check_room(qos.claim, kind)
                with naming_page(number):
                    item = await self._preprocessor.process_page(page, file, spec, qos)
            if key not in items:
                items[key] = self._use(key, kind, item, totals, qos)
        return [items[key] for key in keys]

    def _use(self, key: bytes, kind: Hashable, item: Item, totals: _Totals, qos: Qos) -> Item:
        totals.sizes_bytes[key] = item.size_bytes
        return self._store.use(qos.claim, key, kind, item, sum(totals.sizes_bytes.values()))


@contextmanager
def _blaming(ref: MediaRef, max_tokens: int) -> Iterator[None]:
    try:
        yield
    except TooManyRowsError as error:
        raise too_long(max_tokens, f"{ref.where}: {error}") from error
    except ValueError as error:
        raise RequestError(f"{ref.where}: {error}", code=f"invalid_{ref.kind}", param=ref.where) from error
    except OSError as error:
        raise cannot_store(error) from error
