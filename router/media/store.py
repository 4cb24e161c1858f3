"""The processed media that a router keeps in memory: for the requests in progress, and the latest for reuse."""

from collections import OrderedDict
from collections.abc import Hashable
from weakref import WeakValueDictionary

from common.scheduling.quota import RESERVE_SHARE
from router.budget import Budget, Claim
from router.errors import RequestError
from router.media.preprocessor import Item


class ItemStore:
    """Keys stand for a file's content and how it was cut, never for its URL."""

    def __init__(self, cache_bytes: int, buffer_bytes: int) -> None:
        self._buffer = Budget(buffer_bytes, "--media-buffer-size")
        self._cache_capacity_bytes, self._buffer_capacity_bytes = cache_bytes, buffer_bytes
        self._cache: OrderedDict[bytes, Item] = OrderedDict()
        self._cache_bytes = 0
        self._known = WeakValueDictionary[bytes, Item]()  # those in the cache or the buffer
        self._refused_bytes: dict[Hashable, int] = {}

    def get(self, key: bytes) -> Item | None:
        return self._known.get(key)

    def check_room(self, claim: Claim, kind: Hashable) -> None:
        """Refuse before the work that tells the size, if the last item of this kind was refused and would be again."""
        self._buffer.check(claim, self._refused_bytes.get(kind, 0))

    def use(self, claim: Claim, key: bytes, kind: Hashable, item: Item, own_bytes: int) -> Item:
        """A request keeps its media to its end, to resume after a fault. `own_bytes` is its total with this item."""
        if own_bytes > self._buffer_capacity_bytes:
            raise RequestError(
                "the request's processed media exceeds the server's --media-buffer-size", param="messages"
            )
        item = self._known.setdefault(key, item)
        try:
            self._buffer.hold(claim, item, item.size_bytes)
        except RequestError:
            self._refused_bytes[kind] = min(item.size_bytes, int(RESERVE_SHARE * self._buffer_capacity_bytes))
            raise
        self._refused_bytes.pop(kind, None)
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
