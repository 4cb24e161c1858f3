"""The processed media that a router keeps in memory: for the requests in progress, and the latest for reuse."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from router.errors import RequestError
from router.media.preprocessor import Item


class ItemStore:
    """Keys stand for a file's content and how it was cut, never for its URL."""

    def __init__(self, cache_bytes: int, buffer_bytes: int) -> None:
        self._cache_capacity_bytes, self._buffer_capacity_bytes = cache_bytes, buffer_bytes
        self._cache: OrderedDict[bytes, Item] = OrderedDict()
        self._in_use: dict[bytes, Item] = {}
        self._users: Counter[bytes] = Counter()
        self._cache_bytes = self._in_use_bytes = 0

    def get(self, key: bytes) -> Item | None:
        return self._in_use.get(key) or self._cache.get(key)

    @contextmanager
    def use(self, key: bytes, item: Item, own_bytes: int) -> Iterator[Item]:
        """A request keeps its media to its end, to resume after a fault. `own_bytes` is its total with this item."""
        if own_bytes > self._buffer_capacity_bytes:
            raise RequestError(
                "the request's processed media exceeds the server's --media-buffer-size", param="messages"
            )
        if key not in self._in_use:
            if self._in_use_bytes + item.size_bytes > self._buffer_capacity_bytes:
                raise RequestError("the router's --media-buffer-size is used up", status=503, code="overloaded")
            self._in_use[key] = item
            self._in_use_bytes += item.size_bytes
        self._users[key] += 1
        self._remember(key, self._in_use[key])
        try:
            yield self._in_use[key]
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._in_use_bytes -= self._in_use.pop(key).size_bytes

    def _remember(self, key: bytes, item: Item) -> None:
        if key in self._cache:
            self._cache.move_to_end(key)
        elif item.size_bytes <= self._cache_capacity_bytes:
            self._cache[key] = item
            self._cache_bytes += item.size_bytes
            while self._cache_bytes > self._cache_capacity_bytes:
                self._cache_bytes -= self._cache.popitem(last=False)[1].size_bytes
