"""The processed media that a router keeps in memory: for the requests in progress, and the latest for reuse."""

from collections import OrderedDict
from weakref import WeakValueDictionary

from router.budget import Budget, Claim
from router.errors import RequestError
from router.media.preprocessor import Item


class ItemStore:
    """Keys stand for a file's content and how it was cut, never for its URL."""

    def __init__(self, cache_bytes: int, buffer_bytes: int) -> None:
        self.buffer = Budget(buffer_bytes, "--media-buffer-size")
        self._cache_capacity_bytes, self._buffer_capacity_bytes = cache_bytes, buffer_bytes
        self._cache: OrderedDict[bytes, Item] = OrderedDict()
        self._cache_bytes = 0
        self._known = WeakValueDictionary[bytes, Item]()  # those in the cache or the buffer

    def get(self, key: bytes) -> Item | None:
        return self._known.get(key)

    def use(self, claim: Claim, key: bytes, item: Item, own_bytes: int) -> Item:
        """A request keeps its media to its end, to resume after a fault. `own_bytes` is its total with this item."""
        if own_bytes > self._buffer_capacity_bytes:
            raise RequestError(
                "the request's processed media exceeds the server's --media-buffer-size", param="messages"
            )
        item = self._known.setdefault(key, item)
        self.buffer.hold(claim, item, item.size_bytes)
        self._remember(key, item)
        return item

    def _remember(self, key: bytes, item: Item) -> None:
        if key in self._cache:
            self._cache.move_to_end(key)
        elif item.size_bytes <= self._cache_capacity_bytes:
            self._cache[key] = item
            self._cache_bytes += item.size_bytes
            while self._cache_bytes > self._cache_capacity_bytes:
                self._cache_bytes -= self._cache.popitem(last=False)[1].size_bytes
