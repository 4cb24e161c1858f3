"""What all models of a router share for media, so that its bounds hold however many there are."""

from functools import cached_property

from router.media.destinations import Destinations
from router.media.download import Downloader
from router.media.store import ItemStore
from router.media.workers.pool import MediaWorkerPool
from router.settings import ServingSettings


class MediaResources:
    def __init__(self, settings: ServingSettings) -> None:
        self._settings = settings
        self.downloader = Downloader(
            settings.media_timeout_s, Destinations(settings.media_hosts, settings.media_networks)
        )
        self.store = ItemStore(settings.media_cache_size, settings.media_buffer_size)

    @cached_property
    def workers(self) -> MediaWorkerPool:
        """Text-only models need none."""
        return MediaWorkerPool(self._settings.decoder_timeout_s)
