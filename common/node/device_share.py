"""A node's share of a device that it has in common with others. Routers pass each node's demand to its neighbours."""

from collections.abc import Callable
from typing import NamedTuple

from common.rpc.protocol import Busy, Neighbours
from common.scheduling.aging import STARVATION_LIMITS
from common.scheduling.cores import Demand, allot, ceded_share, stream_pause_s
from common.scheduling.tenant import Priority


class Urgency(NamedTuple):
    priority: Priority
    is_streaming: bool = False
    may_pause: bool = False
    """Whether it has only streams, none of which has a deadline."""


class DeviceShare:
    def __init__(self, send: Callable[[bytes, Busy], None]) -> None:
        self.cores = self.most_threads = 1
        self.threads = 1
        """What it may use now."""
        self.rest_ratio = 0
        """While it has no cores of its own, it rests so many times as long as it works. So it never starves."""
        self.pause_s = 0.0
        """For so much longer its streams leave the cores to others."""
        self.has_paused = False
        """Whether they have done so since the last step."""
        self._send = send
        self._demand: Demand | None = None
        self._ceded_s = self._ceded_share = self._counted_s = 0.0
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

    def take_ceded_s(self, now_s: float) -> float:
        """The time that it has lost to its neighbours since the last call."""
        self._count_ceded(now_s)
        ceded_s, self._ceded_s = self._ceded_s, 0
        return ceded_s

    def _count_ceded(self, now_s: float) -> None:
        self._ceded_s += self._ceded_share * (now_s - self._counted_s)
        self._counted_s = now_s

    def update(self, urgency: Urgency | None, last_step_s: tuple[float, float], now_s: float) -> None:
        """`last_step_s` is when that began and ended."""
        others, (started_s, ended_s) = next(reversed(self._neighbours.values()), []), last_step_s
        pause_s = stream_pause_s(urgency.priority, others, ended_s - started_s) if urgency and urgency.may_pause else 0
        self.pause_s = max(0, ended_s + pause_s - now_s) if pause_s else 0
        demand = (
            Demand(urgency.priority, urgency.is_streaming, self.most_threads) if urgency and not self.pause_s else None
        )
        if demand != self._demand:
            self._demand = demand
            for router in self._neighbours:
                self._send(router, Busy(demand))
        threads = allot(demand, others, self.cores) if demand and others else self.most_threads
        self.threads = threads or self.most_threads
        self.rest_ratio = STARVATION_LIMITS[demand.priority] if demand and not threads else 0
        self._count_ceded(now_s)
        self._ceded_share = ceded_share(demand, others, self.cores) if demand and others else 0
