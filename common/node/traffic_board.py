"""Where a model's routers pool their traffic. They all use the language node with the lowest id."""

from common.rpc.protocol import Offered, OfferedInAll
from common.scheduling.traffic import Recent, merged

_STALE_S = 2  # a router posts twice a second


class TrafficBoard:
    def __init__(self) -> None:
        self._posts: dict[bytes, tuple[Offered, float]] = {}

    def post(self, router: bytes, offered: Offered, now_s: float) -> OfferedInAll:
        """The router that has posted for longest leads."""
        self._posts[router] = offered, now_s
        self._posts = {peer: post for peer, post in self._posts.items() if now_s - post[1] < _STALE_S}
        posts = [each for each, _ in self._posts.values()]
        present = merged(each for post in posts for each in post.present)
        recent = Recent.pooled(post.recent for post in posts)
        return OfferedInAll(present, recent, is_leader=router == next(iter(self._posts)))
