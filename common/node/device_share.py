"""A node's share of a device that it has in common with others. Routers pass each node's demand to its neighbours."""

from collections.abc import Callable

from common.rpc.protocol import Busy, Neighbours
from common.scheduling.aging import STARVATION_LIMITS
from common.scheduling.cores import Demand, allot
from common.scheduling.tenant import Priority

Urgency = tuple[Priority, bool]
"""`Demand`'s priority, and whether it is streaming."""


class DeviceShare:
    def __init__(self, send: Callable[[bytes, Busy], None]) -> None:
        self.cores = self.most_threads = 1
        self.threads = 1
        """What it may use now."""
        self.rest_ratio = 0
        """While it has no cores of its own, it rests so many times as long as it works. So it never starves."""
        self._send = send
        self._demand: Demand | None = None
        self._neighbours: dict[bytes, list[Demand]] = {}  # by the router that said so, the latest last

    @property
    def is_shared(self) -> bool:
        return bool(self._neighbours)

    def receive(self, router: bytes, message: Neighbours) -> None:
        if self._neighbours.pop(router, None) is None:
            self._send(router, Busy(self._demand))
        self._neighbours[router] = message.busy

    def peer_lost(self, peer: bytes) -> None:
        self._neighbours.pop(peer, None)

    def update(self, urgency: Urgency | None) -> None:
        demand = Demand(*urgency, self.most_threads) if urgency else None
        if demand != self._demand:
            self._demand = demand
            for router in self._neighbours:
                self._send(router, Busy(demand))
        others = next(reversed(self._neighbours.values()), [])
        threads = allot(demand, others, self.cores) if demand and others else self.most_threads
        self.threads = threads or self.most_threads
        self.rest_ratio = STARVATION_LIMITS[demand.priority] if demand and not threads else 0
