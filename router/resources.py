"""What all requests of a router share, so that its bounds hold however many models it has."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from common.fair_semaphore import FairExecutor
from common.scheduling.tenant import Tenant
from router.budget import Budget
from router.media.destinations import Destinations
from router.media.download import Downloader
from router.media.store import ItemStore
from router.media.workers.pool import MediaWorkerPool
from router.settings import ServingSettings

T = TypeVar("T")

INLINE_BYTES = 2000  # less is done sooner than a thread would wake
_HEAVY_BYTES = 200_000


class SharedResources:
    def __init__(self, settings: ServingSettings) -> None:
        self._settings = settings
        destinations = Destinations(settings.media_hosts, settings.media_networks)
        self.downloader = Downloader(settings.media_timeout_s, destinations, settings.allowed_local_media_path)
        self.store = ItemStore(settings.media_cache_size, settings.media_buffer_size)
        self.bodies = Budget(max(settings.body_buffer_size, settings.max_body_size), "--body-buffer-size")
        self.disk = Budget(max(settings.media_disk_size, settings.max_media_size), "--media-disk-size")
        self._light, self._heavy = FairExecutor(2, "light"), FairExecutor(1, "heavy")

    @cached_property
    def workers(self) -> MediaWorkerPool:
        """Text-only models need none."""
        return MediaWorkerPool(self._settings.decoder_timeout_s)

    async def offload(self, tenant: Tenant, text_bytes: int, work: Callable[[], T]) -> T:
        """Keep work off the event loop. It takes about as long as tokenizing so much text.

        Heavy work has threads of its own, so that an ordinary request never waits for it.
        """
        if text_bytes < INLINE_BYTES:
            return work()
        return await (self._light if text_bytes < _HEAVY_BYTES else self._heavy).run(tenant, work)
